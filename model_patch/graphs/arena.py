"""Scratch buffers with steady addresses, which all blocks and graphs of one model share."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from ...kernels.formats import Format, Quantized

MIB = 2**20


class Arena:
    def __init__(self, device: torch.device, on_move: Callable[[], None]) -> None:
        self._device, self._on_move = device, on_move
        self._namespace = ""
        self._buffers: dict[str, Tensor] = {}
        self._views: dict[tuple[str, tuple[int, ...], torch.dtype], Tensor] = {}

    @property
    def size(self) -> int:
        return sum(map(len, self._buffers.values()))

    def take(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A contiguous view of the named buffer. Its contents last until that name is next written."""
        name = self._namespace + name
        key = (name, tuple(shape), dtype)
        view = self._views.get(key)
        if view is None:
            size = math.prod(shape) * dtype.itemsize
            view = self._views[key] = self._buffer(name, size)[:size].view(dtype).view(key[1])
        return view

    def take_quantized(self, name: str, shape: Sequence[int], format: Format) -> Quantized:
        scale = self.take(f"{name} scale", shape[:2], torch.float32)
        return Quantized(self.take(name, shape, format.dtype), scale, format)

    @contextmanager
    def namespace(self, name: str) -> Iterator[None]:
        """Buffers taken inside are apart from those of the same names outside, so both can be in use at once."""
        self._namespace = f"{name}: "
        try:
            yield
        finally:
            self._namespace = ""

    def forget_shapes(self) -> None:
        self._views.clear()

    def clear(self) -> None:
        self._announce_move()
        self._buffers.clear()

    def _announce_move(self) -> None:
        self._on_move()
        self._views.clear()

    def _buffer(self, name: str, size: int) -> Tensor:
        if name in self._buffers and len(self._buffers[name]) < size:
            self._announce_move()
            del self._buffers[name]
        if name not in self._buffers:
            # With some room to spare, so that a slightly longer prompt moves nothing.
            with torch.inference_mode(False):
                self._buffers[name] = torch.empty(size + size // 16 + 2 * MIB, dtype=torch.uint8, device=self._device)
        return self._buffers[name]
