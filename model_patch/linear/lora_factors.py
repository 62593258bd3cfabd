"""The factors of the LoRAs that a run leaves unmerged, on the card."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.formats import RANK_STEP, Format, LowRank, rotate
from ...kernels.operation import round_up
from ..graphs.buffer import Buffer
from ..host import memory
from ..host.loras import LayerLoras
from .decision import Decision

LARGEST_SHARE = 4  # factors beyond a quarter of the card stay in RAM, and are copied in at each call
ALIGNMENT = 256


class _Slot(NamedTuple):
    """One layer's share of the buffer."""

    unmerged: LayerLoras
    rank: int
    first_scale: int
    offset: int | None  # None if the factors stay in RAM


class LoraFactors:
    """Lasts as long as the model is loaded. A new strength rewrites only the scales, and nothing moves."""

    def __init__(self, device: torch.device) -> None:
        self._device, self.buffer = device, Buffer(device)
        self._slots: dict[str, _Slot] = {}
        self._filled: dict[str, tuple[bool, LowRank]] = {}  # with whether the down factor is rotated
        self._unmerged: Mapping[str, LayerLoras] = {}
        self._identity: Hashable = None
        self._dtype, self._size = torch.bfloat16, 0
        self._bytes = self._scales = self._wanted_scales = torch.empty(0)

    def growth(self, unmerged: Mapping[str, LayerLoras]) -> int:
        """About how many more bytes of the card `begin` will take."""
        terms = (term for entry in unmerged.values() for term in entry.terms)
        size = sum(term.down.numel() + term.up.numel() for term in terms) * self._dtype.itemsize
        return max(min(size, self._budget()) - self.buffer.size, 0) if unmerged else 0

    def begin(self, unmerged: Mapping[str, LayerLoras], dtype: torch.dtype) -> None:
        """Starts a run."""
        if not unmerged:
            self.clear()
            return
        if unmerged is not self._unmerged or dtype != self._dtype:
            self._assign(unmerged, dtype)
        before, self._bytes = self._bytes, self.buffer.hold(self._size)
        if self.buffer.intact_bytes < self._size or before.data_ptr() != self._bytes.data_ptr():
            self._filled.clear()
        self._scales = self._bytes[: self._wanted_scales.nbytes].view(torch.float32).copy_(self._wanted_scales)

    def _assign(self, unmerged: Mapping[str, LayerLoras], dtype: torch.dtype) -> None:
        """The slots keep their tensors alive, so equal ids mean equal factors."""
        terms = [(name, term) for name, entry in unmerged.items() for term in entry.terms]
        identity = (dtype, *((name, id(term.down), id(term.up), term.first_row) for name, term in terms))
        if identity != self._identity:
            self._filled.clear()
            self._identity, self._dtype = identity, dtype
            self._lay_out(unmerged)
        self._slots = {name: slot._replace(unmerged=unmerged[name]) for name, slot in self._slots.items()}
        self._wanted_scales = torch.tensor([scale for slot in self._slots.values() for scale in _scales_of(slot)])
        self._unmerged = unmerged

    def factors(self, name: str, decision: Decision) -> LowRank | None:
        """Uploads them at first use."""
        slot, rotated = self._slots.get(name), decision.input_format is Format.ROTATED_INT8
        if slot is None or slot.unmerged.layer is not decision.original:
            return None
        if name not in self._filled or self._filled[name][0] != rotated:
            self._filled[name] = rotated, self._fill(slot, rotated)
        lora = self._filled[name][1]
        return lora if slot.offset is not None else lora._replace(scale=torch.tensor(_scales_of(slot)))

    def cache_key_of(self, name: str) -> Hashable:
        """LoRAs with equal keys add the same to the layer."""
        terms = self._slots[name].unmerged.terms if name in self._slots else []
        return tuple((_ByIdentity(term.down), _ByIdentity(term.up), term.scale) for term in terms)

    def clear(self) -> None:
        self._slots, self._filled, self._unmerged, self._identity = {}, {}, {}, None
        self._bytes = self._scales = self._wanted_scales = torch.empty(0)
        self.buffer.clear()

    def _budget(self) -> int:
        return (memory.vram_budget(self._device) + self.buffer.size) // LARGEST_SHARE

    def _lay_out(self, unmerged: Mapping[str, LayerLoras]) -> None:
        ranks = {
            name: round_up(sum(len(term.down) for term in entry.terms), RANK_STEP) for name, entry in unmerged.items()
        }
        self._slots, self._size, first_scale = {}, round_up(4 * sum(ranks.values()), ALIGNMENT), 0
        budget = self._budget()
        for name, entry in unmerged.items():
            size = ranks[name] * (entry.layer.in_features + entry.layer.out_features) * self._dtype.itemsize
            fits = self._size + size <= budget
            self._slots[name] = _Slot(entry, ranks[name], first_scale, self._size if fits else None)
            self._size += round_up(size, ALIGNMENT) * fits
            first_scale += ranks[name]

    def _fill(self, slot: _Slot, rotated: bool) -> LowRank:
        layer, rank = slot.unmerged.layer, slot.rank
        count = rank * (layer.in_features + layer.out_features)
        if slot.offset is None:
            both = torch.empty(count, dtype=self._dtype, device=self._device)
        else:
            both = self._bytes[slot.offset :][: count * self._dtype.itemsize].view(self._dtype)
        down, up = both.zero_().split([rank * layer.in_features, rank * layer.out_features])
        down, up, start = down.view(rank, -1), up.view(-1, rank), 0
        for term in slot.unmerged.terms:
            span, factor = slice(start, start := start + len(term.down)), term.down.to(self._device, non_blocking=True)
            down[span] = rotate(factor) if rotated else factor
            up[term.first_row :][: len(term.up), span] = term.up.to(self._device, non_blocking=True)
        scale = self._scales[slot.first_scale :][:rank]
        return LowRank(down.cpu(), up.cpu(), scale) if slot.offset is None else LowRank(down, up, scale)


class _ByIdentity:
    """Compares by identity, and keeps the tensor so that its id is not reused."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and self._tensor is other._tensor

    def __hash__(self) -> int:
        return id(self._tensor)


def _scales_of(slot: _Slot) -> list[float]:
    scales = [scale for term in slot.unmerged.terms for scale in [term.scale] * len(term.down)]
    return scales + [0.0] * (slot.rank - len(scales))
