"""Keys and values of Qwen-Image 2.1's text and references, which are the same at every step, and for every seed."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.backend import Refusal
from ..host.memory import free_ram
from .prefix_codec import PrefixCodec
from .prefix_store import SLOTS, PrefixStore

MAX_CONDITIONS = 8
SPARE_RAM = 2 * 2**30
NO_ROOM = Refusal(
    "the prefix fits in neither VRAM nor host memory, and is recomputed at every step",
    "Use fewer or smaller references, or int8 in Qwen Image 2.1 Cache.",
)
TOO_MANY = Refusal(f"the run has more than {MAX_CONDITIONS} different conditions, and the later ones are recomputed")


class Condition(NamedTuple):
    """The inputs that a prefix depends on. Reference positions are centred on the target, so its size is one."""

    target: tuple[int, ...]
    slots: tuple[int, ...]
    tensors: Sequence[Tensor]  # the text, then the references

    def matches(self, other: "Condition") -> bool:
        if self[:2] != other[:2] or [x.shape for x in self.tensors] != [x.shape for x in other.tensors]:
            return False
        return all(map(torch.equal, self.tensors, other.tensors))


class Entry:
    """One condition's prefix. `key` is all else that it depends on, or None if that is unknown, and it is not kept."""

    def __init__(self, store: PrefixStore, codec: PrefixCodec, condition: Condition, key: Hashable) -> None:
        self.store, self._codec, self.key = store, codec, key
        self._condition = condition._replace(tensors=[x.clone() for x in condition.tensors])
        self.table: Tensor | None = None  # the target's RoPE table; set once every block is in

    @property
    def rows(self) -> int:
        return self._codec.shape[2]

    def serves(self, condition: Condition) -> bool:
        return self.table is not None and self._condition.matches(condition)

    def put(self, block: int, keys_values: Tensor) -> Tensor:
        """Takes [2, B, P, D], and returns what `get` will, so that a quantised cache serves all steps alike."""
        return self._codec.decode(self.store.write(block, partial(self._codec.encode, keys_values)))

    def get(self, block: int) -> Tensor:
        return self._codec.decode(self.store.read(block))


class PrefixCache:
    """Lasts as long as the model is loaded. After a run it keeps that run's entries, while memory allows."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._in_use: list[Entry] = []
        self._kept: list[Entry] = []

    def find(self, condition: Condition) -> Entry | None:
        """Among this run's."""
        return next((entry for entry in self._in_use if entry.serves(condition)), None)

    def recall(self, condition: Condition, key: Hashable) -> Entry | None:
        """Among the last run's."""
        for entry in self._kept if key is not None else ():
            if entry.key == key and entry.serves(condition) and entry.store.resume():
                self._kept.remove(entry)
                self._in_use.append(entry)
                return entry
        return None

    def create(
        self, condition: Condition, key: Hashable, codec: PrefixCodec, blocks: int, vram: int | None
    ) -> Entry | Refusal:
        """`vram` is what the model can spare of all that ComfyUI counts as free. The rest, or all, goes to RAM.

        Conditions come in the same order in each run, so the first kept entry is the one that this replaces.
        """
        if len(self._in_use) >= MAX_CONDITIONS:
            return TOO_MANY
        store = self._kept.pop(0).store if self._kept else PrefixStore(self._device)
        taken = sum(entry.store.card.evictable for entry in self._in_use) - store.card.unevictable
        fit = 0 if vram is None else (vram - taken) // max(codec.size, 1)
        in_ram = 0 if fit >= blocks else min(blocks - fit + SLOTS, blocks)
        if in_ram and in_ram * codec.size - store.ram_size > max(free_ram() - SPARE_RAM, 0):
            store.clear()
            return NO_ROOM
        self._in_use.append(entry := Entry(store, codec, condition, key))
        store.allocate(blocks, codec.size, in_ram)
        return entry

    def finish(self) -> None:
        """Ends a run. An entry that cannot serve the next one still saves it the mapping and locking of memory."""
        for entry in self._kept:
            entry.store.clear()
        self._kept, self._in_use = self._in_use, []
        for entry in self._kept:
            entry.store.suspend()
            if entry.store.ram_size and free_ram() < SPARE_RAM + entry.store.ram_size:
                entry.store.clear()

    def clear(self) -> None:
        for entry in (*self._in_use, *self._kept):
            entry.store.clear()
        self._in_use, self._kept = [], []
