"""Gives the weights of a block that streams steady addresses, so that it can replay graphs too.

They are copied into one of two slots, on a stream of their own. That stream waits only until the slot is free, and
the CPU runs ahead of the card, so the next block arrives while this one computes.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from ...kernels.formats import LowRank, Weight
from ...kernels.operation import round_up
from ..graphs.buffer import Buffer
from ..host import memory, overrides
from ..host.layers import has_functions, is_patched_as_it_loads
from ..host.types import Layer
from .decision import Decision
from .uploader import ALIGNMENT, WeightUploader

SLOTS = 2  # one is read while the other fills


def can_use_a_slot(linear: Decision) -> bool:
    """Not if other code reads the weight, or if ComfyUI hands it over in 16 bits on some calls only."""
    if linear.format is None or linear.why_own_forward or has_functions(linear.layer):
        return False
    return not (linear.format.is_quantized and is_patched_as_it_loads(linear.layer))


class _Slot:
    def __init__(self, device: torch.device) -> None:
        self.buffer = Buffer(device)
        self.read: torch.cuda.Event | None = None  # when the card is done with what it holds


class _Packer:
    """Copies tensors into a slot, one behind the other."""

    def __init__(self, room: Tensor) -> None:
        self._room, self._used = room, 0

    def weight(self, weight: Weight) -> Weight:
        parts = {name: self._copy(part) for name, part in weight._asdict().items() if isinstance(part, Tensor)}
        return weight._replace(**parts)  # type: ignore[arg-type]

    def lora(self, lora: LowRank | None) -> LowRank | None:
        if lora is None or lora.down.device == self._room.device:
            return lora
        return LowRank(self._copy(lora.down), self._copy(lora.up), self._copy(lora.scale))

    def _copy(self, part: Tensor) -> Tensor:
        start, self._used = self._used, self._used + round_up(part.nbytes, ALIGNMENT)
        place = self._room[start : start + part.nbytes].view(part.dtype).view(part.shape)
        return place.copy_(part, non_blocking=True)


class Slots:
    """The blocks that stream in a forward take the slots in turn."""

    def __init__(self, device: torch.device) -> None:
        self._device, self.uploader = device, WeightUploader(device)
        self._slots = [_Slot(device) for _ in range(SLOTS)]
        self._stream: torch.cuda.Stream | None = None
        self._last_block: int | None = None  # that was copied in this run
        self._turn = 0  # how many have taken a slot in this forward
        self._used = False  # in this run
        self._run = ExitStack()
        self._must_wait = False  # whether the card may still be using what the next copy touches
        self.weights: dict[Layer, Weight] = {}  # of the block that runs now, with their LoRAs; empty if it is resident
        self.addresses: tuple[int, ...] = ()  # of all their tensors

    @property
    def size(self) -> int:
        return sum(slot.buffer.size for slot in self._slots)

    @contextmanager
    def holding(self, number: int, linears: Sequence[Decision], dtype: torch.dtype) -> Iterator[None]:
        """For what is launched inside, on the current stream."""
        self._begin(number)
        slot, weights = self._slots[self._turn % SLOTS], {}
        self._turn, self._used = self._turn + 1, True
        room = slot.buffer.hold(sum(map(self._room_for, linears)))
        packer, like = _Packer(room), room[:0].view(dtype)
        self._must_wait |= not slot.buffer.intact_bytes
        try:
            with self._copying(slot.read):
                for linear in linears:
                    assert linear.format is not None
                    with (
                        linear.format.fetch(linear.layer, like, False) as found,
                        self.uploader.on_card(found) as weight,
                    ):
                        weights[linear.layer] = packer.weight(weight)._replace(lora=packer.lora(linear.lora))
            self.weights, self.addresses = weights, tuple(_addresses(weights.values()))
            yield
        finally:
            self.weights, self.addresses = {}, ()
            if self._stream is not None:
                slot.read = torch.cuda.current_stream(self._device).record_event()

    def load(self, number: int, linears: Sequence[Decision], dtype: torch.dtype) -> None:
        """A block that has room on the card, but is not there yet, goes straight to its own place."""
        self._begin(number)
        like = torch.empty(0, dtype=dtype, device=self._device)
        with self._copying(None):
            for linear in linears:
                assert linear.format is not None
                with linear.format.fetch(linear.layer, like, False):
                    pass

    def finish(self) -> None:
        """Ends a run. If nothing streamed in it, the slots' memory goes back."""
        if self._stream is not None:  # what was allocated on this stream may have been read on the other
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
        self._run.close()
        self.uploader.close()
        if not self._used:
            self.clear()
        self._last_block, self._used = None, False
        for slot in self._slots:
            slot.buffer.release()

    def clear(self) -> None:
        self._slots = [_Slot(self._device) for _ in range(SLOTS)]

    def _begin(self, number: int) -> None:
        if self._last_block is None:
            self._run.enter_context(overrides.on_offload_stream(self._note_streaming))
        if self._last_block is None or number <= self._last_block:  # a new forward
            self._turn, self._must_wait = 0, True
        self._last_block = number

    def _note_streaming(self) -> None:
        """ComfyUI takes the buffer of a layer that it streams to be free once the current stream has caught up."""
        self._must_wait = True

    @contextmanager
    def _copying(self, after: torch.cuda.Event | None) -> Iterator[None]:
        if self._device.type != "cuda" or not memory.may_copy_ahead():
            yield
            return
        self._stream = self._stream or torch.cuda.Stream(self._device, priority=-2)
        computing = torch.cuda.current_stream(self._device)
        if event := computing.record_event() if self._must_wait else after:
            self._stream.wait_event(event)
        try:
            with torch.cuda.stream(self._stream):
                yield
            self._must_wait = False
        finally:
            computing.wait_stream(self._stream)

    def _room_for(self, linear: Decision) -> int:
        """At most: the weight, a scale and a bias in fp32 for each row, and a LoRA that is kept in RAM."""
        assert linear.format is not None
        factors = [part.nbytes for part in linear.source.extra_tensors if part.device != self._device]
        parts = len(Weight._fields) + len(factors)
        return linear.format.size(linear.layer) + 8 * linear.layer.out_features + sum(factors) + parts * ALIGNMENT


def _addresses(weights: Iterable[Weight]) -> Iterator[int]:
    for weight in weights:
        for part in (*weight, *(weight.lora or ())):
            if isinstance(part, Tensor):
                yield from (part.data_ptr(), part.nbytes)
