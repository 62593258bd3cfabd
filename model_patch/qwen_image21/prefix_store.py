"""Where one prefix's blocks lie. Those that the card has no room for are in RAM, and are copied in ahead of time."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...kernels.operation import round_up
from ..graphs.retained import RetainedTensors
from ..host import memory

SLOTS = 2  # on the card, for the blocks in RAM: one is read while the other fills
RAM_STEP = 8 * 2**20  # locking RAM is slow, so the next prompt's slightly longer prefix should fit in the same


@dataclass
class _Slot:
    data: Tensor
    block: int | None = None
    copied: Any = None  # the event after the last copy from or to RAM


class PrefixStore:
    """It lasts from run to run, and reuses its memory for another prefix."""

    def __init__(self, device: torch.device) -> None:
        self.card = RetainedTensors(device)
        self._device, self._streams = device, torch.cuda if device.type == "cuda" else torch.cpu
        self._stream: Any = None
        self._on_card: dict[int, Tensor] = {}
        self._in_ram: dict[int, Tensor] = {}
        self._slots: list[_Slot] = []  # the last used comes last
        self._ram: list[Tensor] = []
        weakref.finalize(self, _free, self._ram).atexit = False

    @property
    def blocks_in_ram(self) -> int:
        return len(self._in_ram)

    @property
    def ram_size(self) -> int:
        return sum(part.nbytes for part in self._ram)

    def size_in_ram(self, block: int) -> int:
        return self._in_ram[block].nbytes if block in self._in_ram else 0

    def allocate(self, blocks: int, size: int, in_ram: int) -> None:
        """The blocks in RAM are spread evenly among the others, so that each copy has the most work to hide behind."""
        self.discard()
        away = [block for block in range(blocks) if (block + 1) * in_ram // blocks > block * in_ram // blocks]
        here = [block for block in range(blocks) if block not in away]
        parts = self.card.allocate([((size,), torch.uint8)] * (len(here) + min(SLOTS, in_ram)))
        self._on_card, self._slots = dict(zip(here, parts, strict=False)), list(map(_Slot, parts[len(here) :]))
        _free(self._ram, keep=in_ram if self._ram and len(self._ram[0]) >= size else 0)
        while len(self._ram) < in_ram:
            self._ram.append(
                torch.empty(len(self._ram[0]) if self._ram else round_up(size, RAM_STEP), dtype=torch.uint8)
            )
            memory.page_lock(self._ram[-1])
        self._in_ram = {block: part[:size] for block, part in zip(away, self._ram, strict=True)}
        if in_ram and self._stream is None:
            ahead = self._device.type == "cuda" and memory.may_copy_ahead()
            self._stream = torch.cuda.Stream(self._device) if ahead else self._computing

    def write(self, block: int, fill: Callable[[Tensor], None]) -> Tensor:
        """Returns the bytes that `fill` has written, on the card. Those of `read` too last until the next call."""
        if block in self._on_card:
            fill(self._on_card[block])
            return self._on_card[block]
        slot = self._slot_for(block)
        self._wait_for(slot)
        fill(slot.data)
        self._copy(slot, block, slot.data, self._in_ram[block])
        return slot.data

    def read(self, block: int) -> Tensor:
        slot = None if block in self._on_card else self._upload(block)
        if slot is not None:
            self._wait_for(slot)
        if self._in_ram:  # after the last comes the next step's first
            self._upload(next((later for later in self._in_ram if later > block), min(self._in_ram)))
        return self._on_card[block] if slot is None else slot.data

    def resume(self) -> bool:
        """Whether it is still whole. A prefix that is all in RAM loses nothing with its slots."""
        if self.card.resume():
            return True
        if self._on_card or not self._in_ram:
            return False
        self._slots = list(map(_Slot, self.card.allocate([(slot.data.shape, torch.uint8) for slot in self._slots])))
        return True

    def suspend(self) -> None:
        self._settle()
        self.card.suspend()
        if not self.card.tensors:
            self.discard()

    def discard(self) -> None:
        self._settle()
        self._on_card, self._in_ram, self._slots = {}, {}, []
        self.card.discard()

    def clear(self) -> None:
        self.discard()
        self.card.clear()
        _free(self._ram)

    @property
    def _computing(self) -> Any:
        return self._streams.current_stream(self._device)

    def _slot_for(self, block: int) -> _Slot:
        slot = next((slot for slot in self._slots if slot.block == block), self._slots[0])
        self._slots.sort(key=lambda other: other is slot)
        return slot

    def _upload(self, block: int) -> _Slot:
        slot = self._slot_for(block)
        if slot.block != block:
            self._copy(slot, block, self._in_ram[block], slot.data)
        return slot

    def _copy(self, slot: _Slot, block: int, source: Tensor, target: Tensor) -> None:
        """It starts once all that has been launched so far is done with the slot."""
        self._stream.wait_stream(self._computing)
        with self._streams.stream(self._stream):
            target.copy_(source, non_blocking=target.is_cuda or source.is_cuda)
        slot.block, slot.copied = block, self._stream.record_event()

    def _wait_for(self, slot: _Slot) -> None:
        if slot.copied is not None:
            self._computing.wait_event(slot.copied)

    def _settle(self) -> None:
        if self._stream is not None and self._device.type == "cuda":
            self._stream.synchronize()


def _free(ram: list[Tensor], keep: int = 0) -> None:
    while len(ram) > keep:
        memory.page_unlock(ram.pop())
