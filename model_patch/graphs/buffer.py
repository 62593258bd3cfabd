"""Bytes on the card that stay at one address for as long as they can."""

from collections.abc import Callable

import torch
from torch import Tensor

from .. import totals
from ..host import pages
from ..host.pages import Pages

MIB = 2**20
SMALLEST_PAGED = 8 * MIB  # below this, a page of its own would be mostly empty


class Buffer:
    """Under dynamic VRAM a large one grows in place, and ComfyUI can have its memory between runs.

    Otherwise it is an ordinary tensor with room to spare, which moves when it outgrows that.
    """

    def __init__(self, device: torch.device, on_move: Callable[[], None] = lambda: None) -> None:
        self._device, self._on_move = device, on_move
        self.pages: Pages | None = None
        self._bytes: Tensor | None = None
        self.usable_bytes = 0  # bytes that may be touched now
        self.intact_bytes = 0  # bytes that the last `hold` found as they were left
        totals.watch(self, device.type)

    @property
    def size(self) -> int:
        """What it takes of the card."""
        return self.pages.resident if self.pages else self.usable_bytes

    def hold(self, size: int) -> Tensor:
        """At least `size` bytes, until `release`."""
        if self._bytes is not None and size <= self.usable_bytes:
            self.intact_bytes = self.usable_bytes
            return self._bytes
        held = self.pages.hold(size) if self.pages and size <= self.pages.capacity else None
        if held is None:
            held = self._move(size)
        self._bytes, self.usable_bytes, self.intact_bytes = (
            held,
            len(held),
            self.pages.intact_bytes if self.pages else 0,
        )
        return held

    def release(self, worth_keeping: bool = False) -> None:
        if self.pages:
            self.pages.release(worth_keeping)
            self._bytes, self.usable_bytes = None, 0

    def clear(self) -> None:
        self.release()
        self.pages, self._bytes, self.usable_bytes, self.intact_bytes = None, None, 0, 0

    def _move(self, size: int) -> Tensor:
        """Views of the old pages may still be in use, so those stay held until the last view is gone."""
        if self.pages or self._bytes is not None:
            self._on_move()
        self.pages, self._bytes, self.usable_bytes = None, None, 0
        if size >= SMALLEST_PAGED and pages.available(self._device):
            paged = Pages(self._device, size)
            if (held := paged.hold(size)) is not None:
                self.pages = paged
                return held
        with torch.inference_mode(False):  # the model's usual picture sizes differ by a seventh
            return torch.empty(size + min(size // 6, 32 * MIB) + 2 * MIB, dtype=torch.uint8, device=self._device)
