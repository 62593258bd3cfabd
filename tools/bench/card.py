"""Watches and limits the server's VRAM from outside, where dynamic VRAM is visible too."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..host import GIB, ToolError

SAMPLE_SECONDS = 0.05
CONTEXT_BYTES = GIB // 2  # about what an idle server holds
SETTLE_SECONDS = 2.0  # comfy-aimdo does not reread the card's free memory for every allocation
COPY_BYTES, COPIES = 256 * 2**20, 8


def copy_bandwidth() -> float:
    """Bytes a second from pinned RAM to the card, by the fastest of a few copies."""
    source = torch.zeros(COPY_BYTES, dtype=torch.uint8, pin_memory=True)
    target, seconds = source.cuda(), []
    for _ in range(COPIES):
        start = time.perf_counter()
        target.copy_(source)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    del target
    torch.cuda.empty_cache()
    return COPY_BYTES / min(seconds)


class Card:
    """Make one while the server is up and holds no model: all figures are above that level."""

    def __init__(self) -> None:
        self._present = torch.cuda.is_available()
        self._ballast: torch.Tensor | None = None
        self._idle = self._used_by_others() if self._present else 0

    def cap(self, gib: float | None) -> None:
        """Fill the card so that the server has as much as on a card of this size. It must hold no weights."""
        self._ballast = None
        torch.cuda.empty_cache()
        if gib is None:
            return
        if not self._present:
            raise ToolError("A VRAM cap needs a GPU.")
        available = torch.cuda.mem_get_info()[1] - self._idle + CONTEXT_BYTES
        if gib * GIB > available:
            raise ToolError(f"Cannot cap VRAM at {gib:g} GiB: the card has {available / GIB:.1f} GiB to give.")
        self._ballast = torch.empty(available - int(gib * GIB), dtype=torch.uint8, device="cuda")
        time.sleep(SETTLE_SECONDS)

    @contextmanager
    def watch(self) -> Iterator[list[float]]:
        """Yields a list that fills with readings in GiB; without a GPU it stays empty."""
        readings: list[float] = []
        done = threading.Event()

        def read() -> None:
            while self._present:
                last = done.wait(SAMPLE_SECONDS)
                readings.append((self._used_by_others() - self._idle) / GIB)
                if last:
                    return

        reader = threading.Thread(target=read)
        reader.start()
        try:
            yield readings
        finally:
            done.set()
            reader.join()

    def _used_by_others(self) -> int:
        free, total = torch.cuda.mem_get_info()
        return total - free - (0 if self._ballast is None else self._ballast.nbytes)
