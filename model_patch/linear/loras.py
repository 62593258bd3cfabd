"""LoRAs beside the weights: which ones a run takes out of ComfyUI's loading, and their factors on the card."""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ...kernels.formats import RANK_STEP, Format, LowRank, rotate
from ...kernels.operation import round_up
from ..graphs.buffer import Buffer
from ..host import loras, memory, patchers
from ..host.cloning import memo
from ..host.loras import Taken
from ..host.modules import is_plain, is_touched, layer_at
from ..host.types import Patcher
from .decision import Decision
from .formats import recognise
from .policy import Policy

LARGEST_SHARE = 4  # factors beyond a quarter of the card stay in RAM, and are copied in at each call
ALIGNMENT = 256


def take_out(patcher: Patcher, policy: Policy) -> dict[str, Taken]:
    """By layer name. On a 16-bit file in mode fast a baked LoRA loses nothing and costs no time in a step."""
    if policy.stock_arithmetic or not patcher.patches or not loras.can_take_loras(patcher):
        return {}
    # Looking at each patch takes a twentieth of a short run, so the result stays with the MODEL.
    premises = (policy, patcher.patches_uuid, *patcher.object_patches)
    known, taken = memo(patcher).get("loras", (None, {}))
    if known != premises or not _are_untouched(patcher, taken):
        taken = _find(patcher, policy)
        memo(patcher)["loras"] = premises, taken
    return cast(dict[str, Taken], taken)


def _are_untouched(patcher: Patcher, taken: Mapping[str, Taken]) -> bool:
    network = patchers.network(patcher)
    with suppress(KeyError):
        return all(layer_at(network, name) is layer and not is_touched(layer) for name, (layer, *_) in taken.items())
    return False


def _find(patcher: Patcher, policy: Policy) -> dict[str, Taken]:
    network, dynamic, taken, quantized = patchers.network(patcher), patcher.is_dynamic(), {}, False
    swapped = patchers.swapped_prefixes(patcher)
    for name in loras.patched_layers(patcher):
        with suppress(KeyError):
            layer = layer_at(network, name)
            format = recognise(layer, dynamic)
            usable = format and is_plain(layer, ("",)) and not f"{name}.".startswith(swapped)
            if format and usable and (entry := loras.take(patcher, name, layer)):
                taken[name], quantized = entry, quantized or format.is_quantized
    return taken if quantized or policy.mode == "8bit" else {}


class _Slot(NamedTuple):
    """One layer's share of the buffer."""

    taken: Taken
    rank: int
    first_scale: int
    offset: int | None  # None if the factors stay in RAM


class Loras:
    """Lasts as long as the model is loaded. A new strength rewrites only the scales, and nothing moves."""

    def __init__(self, device: torch.device) -> None:
        self._device, self.buffer = device, Buffer(device)
        self._slots: dict[str, _Slot] = {}
        self._filled: dict[str, tuple[bool, LowRank]] = {}  # with whether the down factor is rotated
        self._taken: Mapping[str, Taken] = {}
        self._identity: Hashable = None
        self._dtype, self._size = torch.bfloat16, 0
        self._bytes = self._scales = self._wanted_scales = torch.empty(0)

    def begin(self, taken: Mapping[str, Taken], dtype: torch.dtype) -> None:
        """Starts a run."""
        if not taken:
            self.clear()
            return
        if taken is not self._taken or dtype != self._dtype:
            self._adopt(taken, dtype)
        before, self._bytes = self._bytes, self.buffer.hold(self._size)
        if self.buffer.intact < self._size or before.data_ptr() != self._bytes.data_ptr():
            self._filled.clear()
        self._scales = self._bytes[: self._wanted_scales.nbytes].view(torch.float32).copy_(self._wanted_scales)

    def _adopt(self, taken: Mapping[str, Taken], dtype: torch.dtype) -> None:
        """The slots keep their tensors alive, so equal ids mean equal factors."""
        terms = [(name, term) for name, entry in taken.items() for term in entry.terms]
        identity = (dtype, *((name, id(term.down), id(term.up), term.first_row) for name, term in terms))
        if identity != self._identity:
            self._filled.clear()
            self._identity, self._dtype = identity, dtype
            self._lay_out(taken)
        self._slots = {name: slot._replace(taken=taken[name]) for name, slot in self._slots.items()}
        self._wanted_scales = torch.tensor([scale for slot in self._slots.values() for scale in _scales_of(slot)])
        self._taken = taken

    def factors(self, name: str, decision: Decision) -> LowRank | None:
        """Uploads them at first use."""
        slot, rotated = self._slots.get(name), decision.input_format is Format.ROTATED_INT8
        if slot is None or slot.taken.layer is not decision.original:
            return None
        if name not in self._filled or self._filled[name][0] != rotated:
            self._filled[name] = rotated, self._fill(slot, rotated)
        lora = self._filled[name][1]
        return lora if slot.offset is not None else lora._replace(scale=torch.tensor(_scales_of(slot)))

    def describe(self, name: str) -> Hashable:
        """Equal descriptions add the same to the layer."""
        terms = self._slots[name].taken.terms if name in self._slots else []
        return tuple((_Same(term.down), _Same(term.up), term.scale) for term in terms)

    def clear(self) -> None:
        self._slots, self._filled, self._taken, self._identity = {}, {}, {}, None
        self._bytes = self._scales = self._wanted_scales = torch.empty(0)
        self.buffer.clear()

    def _lay_out(self, taken: Mapping[str, Taken]) -> None:
        ranks = {
            name: round_up(sum(len(term.down) for term in entry.terms), RANK_STEP) for name, entry in taken.items()
        }
        self._slots, self._size, first_scale = {}, round_up(4 * sum(ranks.values()), ALIGNMENT), 0
        budget = (memory.room(self._device) + self.buffer.size) // LARGEST_SHARE
        for name, entry in taken.items():
            size = ranks[name] * (entry.layer.in_features + entry.layer.out_features) * self._dtype.itemsize
            fits = self._size + size <= budget
            self._slots[name] = _Slot(entry, ranks[name], first_scale, self._size if fits else None)
            self._size += round_up(size, ALIGNMENT) * fits
            first_scale += ranks[name]

    def _fill(self, slot: _Slot, rotated: bool) -> LowRank:
        layer, rank = slot.taken.layer, slot.rank
        count = rank * (layer.in_features + layer.out_features)
        if slot.offset is None:
            both = torch.empty(count, dtype=self._dtype, device=self._device)
        else:
            both = self._bytes[slot.offset :][: count * self._dtype.itemsize].view(self._dtype)
        down, up = both.zero_().split([rank * layer.in_features, rank * layer.out_features])
        down, up, start = down.view(rank, -1), up.view(-1, rank), 0
        for term in slot.taken.terms:
            span, factor = slice(start, start := start + len(term.down)), term.down.to(self._device, non_blocking=True)
            down[span] = rotate(factor) if rotated else factor
            up[term.first_row :][: len(term.up), span] = term.up.to(self._device, non_blocking=True)
        scale = self._scales[slot.first_scale :][:rank]
        return LowRank(down.cpu(), up.cpu(), scale) if slot.offset is None else LowRank(down, up, scale)


class _Same:
    """Compares by identity, and keeps the tensor so that its id is not reused."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self._tensor is other._tensor

    def __hash__(self) -> int:
        return id(self._tensor)


def _scales_of(slot: _Slot) -> list[float]:
    scales = [scale for term in slot.taken.terms for scale in [term.scale] * len(term.down)]
    return scales + [0.0] * (slot.rank - len(scales))
