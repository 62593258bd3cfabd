"""Keys and values of Qwen-Image 2.1's text and references, which are the same at every step of a run."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.backend import Refusal
from ...kernels.formats import rotate
from ...kernels.quantize import SCALE_FLOOR
from ..host.memory import free_memory, page_lock, page_unlock
from ..host.types import Patcher
from ..report.counters import Report

MOST_CONDITIONS = 8
LEVELS = {"int8": 127, "int4": 7}
ROTATED = 64  # values at a time before quantising, as in ComfyUI; an outlier would round the others to zero
NO_ROOM = Refusal(
    "the prefix fits in neither VRAM nor host memory, and is recomputed at every step",
    "Use fewer or smaller references, or int8 in Qwen Image 2.1 Cache.",
)
TOO_MANY = Refusal(f"the run has more than {MOST_CONDITIONS} different conditions, and the later ones are recomputed")


class Condition(NamedTuple):
    """All that a prefix depends on. Reference positions are centred on the target, so its size is part of that."""

    target: tuple[int, ...]
    slots: tuple[int, ...]
    tensors: Sequence[Tensor]  # the text, then the references

    def matches(self, other: "Condition") -> bool:
        if self[:2] != other[:2] or [x.shape for x in self.tensors] != [x.shape for x in other.tensors]:
            return False
        return all(map(torch.equal, self.tensors, other.tensors))


class Entry:
    """One condition's prefix, in storage of its own: [blocks, K or V, B, P, H, head width]."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device, levels: int | None) -> None:
        self._levels = levels
        self.table: Tensor | None = None  # the target's RoPE table; set once every block is in
        stored = (*shape[:-1], shape[-1] // 2) if levels == LEVELS["int4"] else shape
        self.data = torch.empty(stored, dtype=torch.int8 if levels else dtype, device=device)
        self.scale = torch.empty((*shape[:-1], 1), dtype=torch.float32, device=device) if levels else None

    @property
    def rows(self) -> int:
        return self.data.shape[3]

    def put(self, block: int, keys_values: Tensor) -> None:
        """Takes [2, B, P, D]."""
        values = keys_values.unflatten(-1, (self.data.shape[4], -1))
        if self._levels and self.scale is not None:
            values = rotate(values, ROTATED)
            scale = (values.abs().amax(-1, keepdim=True) / self._levels).clamp_min(SCALE_FLOOR)
            self.scale[block], values = scale, (values / scale).round().to(torch.int8)
            if self._levels == LEVELS["int4"]:
                values = (values[..., 0::2] << 4) | (values[..., 1::2] & 15)
        self.data[block] = values

    def get(self, block: int, like: Tensor) -> Tensor:
        values = self.data[block].to(like.device, non_blocking=True)
        if self.scale is not None:
            if self._levels == LEVELS["int4"]:
                values = torch.stack([values >> 4, values << 4 >> 4], -1).flatten(-2)
            values = rotate(values * self.scale[block].to(like.device), ROTATED).to(like.dtype)
        return values.flatten(-2)


class PrefixCache:
    """Lasts for one run."""

    def __init__(self, patcher: Patcher, report: Report) -> None:
        self._patcher, self._device, self._report = patcher, patcher.load_device, report
        self._entries: list[tuple[Condition, Entry]] = []
        self._locked: list[Tensor] = []

    def find(self, condition: Condition) -> Entry | None:
        filled = ((known, entry) for known, entry in self._entries if entry.table is not None)
        return next((entry for known, entry in filled if known.matches(condition)), None)

    def create(
        self, condition: Condition, shape: Sequence[int], dtype: torch.dtype, options: Mapping[str, Any]
    ) -> Entry | Refusal:
        """`options` are those of ComfyUI's Qwen Image 2.1 Cache node."""
        if len(self._entries) >= MOST_CONDITIONS:
            return TOO_MANY
        levels = LEVELS.get(options.get("dtype", "default"))
        size = math.prod(shape) * {None: dtype.itemsize, 127: 1, 7: 0.5}[levels]
        device = self._device_for(size, options.get("device", "auto"))
        if device is None:
            return NO_ROOM
        entry = Entry(shape, dtype, device, levels)
        if device != self._device:
            self._report.note("The prefix cache is in host memory, and is copied to the card at every step.")
            if page_lock(entry.data):
                self._locked.append(entry.data)
        self._entries.append((condition._replace(tensors=[x.clone() for x in condition.tensors]), entry))
        return entry

    def _device_for(self, size: float, wanted: str) -> torch.device | None:
        cpu, card = torch.device("cpu"), self._device
        if wanted == "gpu":  # the patcher also counts what evicting weights would free
            return card if self._patcher.get_free_memory(card) > 1.25 * size else None
        if wanted != "cpu" and free_memory(card) > 3 * size:
            return card
        return cpu if free_memory(cpu) > 2 * size else None

    def free(self) -> None:
        if self._locked:
            torch.cuda.synchronize(self._device)  # a copy may still be reading them
        while self._locked:
            page_unlock(self._locked.pop())
        for _, entry in self._entries:  # a failed run's traceback may still hold the entries
            entry.data, entry.scale, entry.table = torch.empty(0), None, None
        self._entries.clear()
