"""Uploads packed weights to the card while it computes.

ComfyUI does that for its own layers, which it locks in RAM. GGUF's lie in a mapped file, from which a plain copy is
slow and holds the card up. So they go through a ring of locked RAM into a ring on the card, on a stream of their own.
The rings are fixed, so that uploading takes no more memory however far the CPU runs ahead.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.formats import Weight
from ...kernels.operation import round_up
from ..host import memory

RING_BYTES = 2**27  # bytes: about one block of the 20B model in Q4_K
ALIGNMENT = 512


class _Upload(NamedTuple):
    start: int
    stop: int
    read: torch.cuda.Event  # when the card is done with these bytes


class WeightUploader:
    """Its rings last for one run, and are made only if a weight has to be uploaded."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._rings: _RingBuffers | None = None

    def on_card(self, weight: Weight) -> AbstractContextManager[Weight]:
        """For what is launched inside, on the current stream. Only one weight may be uploading at a time."""
        parts = [part for part in (weight.data, weight.bias) if part is not None]
        if all(part.device == self._device for part in parts):
            return nullcontext(weight)
        fits = all(part.is_cpu for part in parts) and sum(map(_room_for, parts)) <= RING_BYTES
        is_cuda = self._device.type == "cuda"
        if fits and is_cuda and memory.may_copy_ahead():
            return self._uploading(weight, parts)
        return nullcontext(_with_parts(weight, [part.to(self._device, non_blocking=is_cuda) for part in parts]))

    def close(self) -> None:
        self._rings = None

    @contextmanager
    def _uploading(self, weight: Weight, parts: Sequence[Tensor]) -> Iterator[Weight]:
        self._rings = self._rings or _RingBuffers(self._device)
        with self._rings.uploading(parts) as uploaded:
            yield _with_parts(weight, uploaded)


class _RingBuffers:
    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._card = torch.empty(RING_BYTES, dtype=torch.uint8, device=device)
        self._ram = torch.empty(RING_BYTES, dtype=torch.uint8, pin_memory=True) if memory.may_lock_pages() else None
        self._uploads: deque[_Upload] = deque()
        self._stream.wait_stream(torch.cuda.current_stream(device))  # earlier work may still be using that memory

    @contextmanager
    def uploading(self, parts: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        sizes, computing = list(map(_room_for, parts)), torch.cuda.current_stream(self._device)
        *starts, stop = accumulate(sizes, initial=self._free_start(sum(sizes)))
        if self._ram is not None:
            parts = _copied(parts, self._ram, starts)
        try:
            with torch.cuda.stream(self._stream):
                uploaded = _copied(parts, self._card, starts)
        finally:
            computing.wait_stream(self._stream)
        try:
            yield uploaded
        finally:
            self._uploads.append(_Upload(starts[0], stop, computing.record_event()))

    def _free_start(self, size: int) -> int:
        """Waits until the card has read what was there."""
        start = self._uploads[-1].stop if self._uploads else 0
        if start + size > RING_BYTES:
            start = 0
        while any(upload.start < start + size and start < upload.stop for upload in self._uploads):
            self._uploads.popleft().read.synchronize()
        return start


def _copied(parts: Sequence[Tensor], ring: Tensor, starts: Sequence[int]) -> list[Tensor]:
    return [
        ring[start : start + part.nbytes].view(part.dtype).view(part.shape).copy_(part, non_blocking=True)
        for part, start in zip(parts, starts, strict=True)
    ]


def _room_for(part: Tensor) -> int:
    return round_up(part.nbytes, ALIGNMENT)


def _with_parts(weight: Weight, parts: Sequence[Tensor]) -> Weight:
    return weight._replace(data=parts[0], bias=None if weight.bias is None else parts[1])
