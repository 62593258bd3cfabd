"""New servers for the contenders, started ahead where the card has room for idle ones."""

import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ...api_workflows.client import Json
from ..host import GIB, comfyui_path, has_nvidia_gpu
from ..server import Server
from ..worker import Cache, Setup
from . import files

if TYPE_CHECKING:
    from .card import Card

MAX_AHEAD = 8
ROOM_MIB = 40 * 1024  # each idle server holds about 500


class Servers(ExitStack):
    """`count` will be asked for. They share the folder `tuning`; without one, each starts with nothing compiled.

    With `cache`, that has all that they find compiled.
    """

    def __init__(self, count: int, flags: Sequence[str], tuning: Path | None, cache: Cache | None = None) -> None:
        super().__init__()
        self._flags, self._tuning, self.cache = flags, tuning, cache
        self._ahead = min(count, MAX_AHEAD) if _card_has_room() else 1
        self._idle: list[Server] = []

    def start(self) -> None:
        """Returns at once."""
        self._idle = [self._launch() for _ in range(self._ahead)]

    @contextmanager
    def new(self) -> Iterator[Server]:
        """One that has run nothing. It is stopped at the end of the block."""
        server = self._idle.pop() if self._idle else self._launch()
        try:
            for each in (server, *self._idle):
                each.client.get("/queue")  # waits for it, as a server that is starting would disturb the timing
            yield server
        finally:
            server.stop()
            shutil.rmtree(server.base, ignore_errors=True)

    def stop_for_reuse(self, server: Server) -> Setup:
        """Stops a server, so that `warm-up` or `serve` can run on its nodes, files and flags."""
        server.stop()
        return Setup(comfyui_path(), [*self._flags, "--base-directory", str(server.base)], self.cache)

    def _launch(self) -> Server:
        server = Server(
            self._flags, environment=self.cache.environment if self.cache else None, cold=self._tuning is None
        )
        if self._tuning is not None:
            self._tuning.mkdir(parents=True, exist_ok=True)
            (server.base / "user" / "qwen_fast").symlink_to(self._tuning, target_is_directory=True)
        return self.enter_context(server)


def link_files(server: Server, workflow: Json, seeded: Mapping[files.Wanted, Path]) -> None:
    for file in seeded.keys() & files.wanted(workflow):
        server.add_model(file.folder, seeded[file], file.name)


def cap_vram(server: Server, card: "Card", free_gib: int | None) -> None:
    """The server must hold no model."""
    gib = free_gib and free_gib + 0.5  # with the server's own context
    card.cap(gib)
    server.client.post("/helpers/address_range", {"bytes": gib and int(gib * GIB)})


def _card_has_room() -> bool:
    """Without PyTorch, which takes seconds to import."""
    if not has_nvidia_gpu() or not shutil.which("nvidia-smi"):
        return False
    query = ["nvidia-smi", "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
    free = subprocess.run(query, capture_output=True, text=True, check=False).stdout.split()
    return bool(free) and all(mib.isdecimal() and int(mib) >= ROOM_MIB for mib in free)
