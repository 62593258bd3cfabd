"""Tensors on the card that last from one run to the next, unless ComfyUI needs their memory meanwhile."""

import math
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ...kernels.operation import round_up
from ..host.memory import free_memory
from .buffer import Buffer

Layout = tuple[Sequence[int], torch.dtype]
ALIGNMENT = 256
SPARE = 2  # without dynamic VRAM nothing can evict them, so they stay only while this many times their size is free


def size_of(layout: Layout) -> int:
    return round_up(math.prod(layout[0]) * layout[1].itemsize, ALIGNMENT)


class RetainedTensors:
    """The tensors may be touched only from `allocate`, or a `resume` that succeeds, until `suspend`."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._buffer, self._size = device, Buffer(device), 0
        self.tensors: list[Tensor] = []

    @property
    def evictable(self) -> int:
        """The bytes of the tensors that ComfyUI counts as free, since it can take them between runs."""
        return self._size if self._buffer.pages else 0

    @property
    def unevictable(self) -> int:
        return self._size - self.evictable

    def allocate(self, layouts: Sequence[Layout]) -> list[Tensor]:
        self.discard()
        *starts, size = accumulate(map(size_of, layouts), initial=0)
        memory = self._buffer.hold(size)
        self._size, self.tensors = size, [
            memory[start:][: math.prod(shape) * dtype.itemsize].view(dtype).view(tuple(shape))
            for start, (shape, dtype) in zip(starts, layouts, strict=True)
        ]  # fmt: skip
        return self.tensors

    def resume(self) -> bool:
        """Whether all of them still hold what they did."""
        if self.tensors and self._buffer.size >= self._size:
            self._buffer.hold(self._size)
            if self._buffer.intact_bytes >= self._size:
                return True
        self.discard()
        return False

    def suspend(self) -> None:
        self._buffer.release(worth_keeping=bool(self.tensors))
        if self._buffer.pages is None and free_memory(self._device) < SPARE * self._size:
            self.clear()

    def discard(self) -> None:
        """Evictable pages stay mapped, which spares the next `allocate` that work."""
        self._size, self.tensors = 0, []
        self._buffer.release()
        if self._buffer.pages is None:
            self._buffer.clear()

    def clear(self) -> None:
        self.discard()
        self._buffer.clear()
