"""Scratch buffers with steady addresses, which all blocks and graphs of one model share."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from ...kernels.formats import Format, Quantized
from .buffer import Buffer


class Arena:
    def __init__(self, device: torch.device, on_move: Callable[[], None]) -> None:
        self._device, self._on_move = device, on_move
        self._namespace, self._frozen = "", False
        self._buffers: dict[str, Buffer] = {}
        self._views: dict[tuple[str, tuple[int, ...], torch.dtype], Tensor] = {}
        self._sizes: dict[str, int] = {}

    @property
    def size(self) -> int:
        return sum(buffer.size for buffer in self._buffers.values())

    @property
    def unevictable(self) -> int:
        """The bytes that ComfyUI gets back only by unloading the model."""
        return sum(buffer.size for buffer in self._buffers.values() if buffer.pages is None)

    def take(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A contiguous view of the named buffer. Its contents last until that name is next written, within the run."""
        name = self._namespace + name
        key = (name, tuple(shape), dtype)
        view = self._views.get(key)
        if view is None:
            size = math.prod(shape) * dtype.itemsize
            if self._frozen and (name not in self._buffers or self._buffers[name].usable_bytes < size):
                raise RuntimeError(f"the buffer {name!r} was not ready before the capture")
            if name not in self._buffers:
                self._buffers[name] = Buffer(self._device, self._announce_move)
            view = self._buffers[name].hold(size)[:size].view(dtype).view(key[1])
            self._views[key] = view
        self._sizes[name] = max(self._sizes.get(name, 0), view.nbytes)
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

    @contextmanager
    def tracking_sizes(self) -> Iterator[Mapping[str, int]]:
        """Gives the size of each buffer that is taken inside."""
        self._sizes = {}
        try:
            yield self._sizes
        finally:
            self._sizes = {}

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Memory that is allocated during a capture exists only while that graph runs, so no buffer may grow."""
        self._frozen = True
        try:
            yield
        finally:
            self._frozen = False

    def hold(self, sizes: Mapping[str, int]) -> None:
        """A graph uses buffers without taking them, and since the last run they may have lost their memory."""
        for name, size in sizes.items():
            if self._buffers[name].usable_bytes < size:
                self._buffers[name].hold(size)

    def release(self) -> None:
        """Ends a run."""
        self._views.clear()
        for buffer in self._buffers.values():
            buffer.release()

    def clear(self) -> None:
        self._announce_move()
        self.release()
        self._buffers.clear()

    def _announce_move(self) -> None:
        self._on_move()
        self._views.clear()
