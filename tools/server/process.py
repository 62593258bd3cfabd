"""Runs a private ComfyUI server on loopback, with this pack installed in a temporary base directory."""

import importlib.util
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...api_workflows.client import Client
from ..checkout import ROOT
from ..host import LAUNCH_ENVIRONMENT, comfyui_path, device_flags, gguf_loader_path
from ..worker.process import THREAD_DIED, Process

KERNEL_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
# A second custom node whose modules are those of tools/, so that the pack itself never imports the helpers.
HELPER_PACKAGE = f"__path__ = [{str(ROOT)!r}]\nfrom .tools.server.helper_nodes import comfy_entrypoint\n"
GGUF_PACKAGE = f"__path__ = [{str(ROOT)!r}]\nfrom .tools.seeded.gguf_loader import NODE_CLASS_MAPPINGS\n"


class Server(Process):
    """A context manager. Entering returns at once, so files can be written meanwhile; `client` waits for the server.

    `pack` is linked into `custom_nodes` as `pack_name`.
    A `cold` server has kernel caches of its own, which start empty.
    """

    _client: Client | None

    def __init__(
        self,
        flags: Sequence[str] = (),
        *,
        environment: Mapping[str, str] | None = None,
        pack: Path = ROOT,
        pack_name: str = "ComfyUI-Qwen-Fast",
        cold: bool = False,
    ) -> None:
        self._comfyui = comfyui_path()
        self._flags = [*device_flags(), *flags]
        self._environment = {**LAUNCH_ENVIRONMENT, **(environment or {})}
        self.base = Path(tempfile.mkdtemp(prefix="qwen-fast-server-"))
        if cold:
            self._environment |= {name: str(self.base / name.lower()) for name in KERNEL_CACHES}
        self.log = self.base / "server.log"
        self.output = self.base / "output"
        self._lay_out(pack, pack_name)

    def __enter__(self) -> "Server":
        self._launch()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        shutil.rmtree(self.base, ignore_errors=True)

    @property
    def client(self) -> Client:
        if self._client is None:
            self.wait_until_listening()
            self._client = Client(self.url, self.check)
        return self._client

    def add_model(self, folder: str, file: Path, name: str | None = None) -> str:
        """Link a file into `models/<folder>`, and return the name that loader nodes list it under."""
        link = self.base / "models" / folder / (name or file.name)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(file.absolute())
        return name or file.name

    def log_text(self) -> str:
        return self.log.read_bytes().decode(errors="replace")

    def _worker_thread_died(self) -> bool:
        return THREAD_DIED in self.log_text()

    def _lay_out(self, pack: Path, pack_name: str) -> None:
        helpers = self.base / "custom_nodes" / "qwen_fast_helpers"
        for folder in (helpers, self.base / "user", self.base / "no_frontend", self.output):
            folder.mkdir(parents=True, exist_ok=True)
        (helpers / "__init__.py").write_text(HELPER_PACKAGE, encoding="utf-8")
        (helpers.parent / pack_name).symlink_to(pack.resolve(), target_is_directory=True)
        gguf_loader = helpers.with_name("qwen_fast_gguf_loader")
        if real := gguf_loader_path():
            gguf_loader.symlink_to(real, target_is_directory=True)
        elif importlib.util.find_spec("gguf") is not None:
            gguf_loader.mkdir()
            (gguf_loader / "__init__.py").write_text(GGUF_PACKAGE, encoding="utf-8")

    def _launch(self) -> None:
        self._client = None
        flags = ["--base-directory", str(self.base)]
        if importlib.util.find_spec("comfyui_frontend_package") is None:
            flags += ["--front-end-root", str(self.base / "no_frontend")]
        with self.log.open("ab") as log:
            self._start(self._comfyui, flags + self._flags, self._environment, self.base, log)
