"""Decides, before ComfyUI loads a model, which of its layers get 8-bit copies and which stay off the card."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import comfy.model_management
import torch

from ..kernels.backend import card
from ..kernels.formats import FP8_TYPES, ROTATION_GROUP, Format
from . import eight_bit, precision, probes
from .host import Patcher
from .precision import Role
from .residency import was_loaded
from .settings import Settings
from .weights import Layer, storage

WORKING_MEMORY = 2 * 2**30  # the arena, the modulation table and ComfyUI's own margin


class Placement(NamedTuple):
    copies: eight_bit.Copies | None = None
    off_card: tuple[Layer, ...] = ()  # replaced by a copy, or needed only for a new timestep
    modulation_bytes: int = 0  # how much of that is modulation


def is_patched(patcher: Patcher, name: str) -> bool:
    return any(f"diffusion_model.{name}.{part}" in patcher.patches for part in ("weight", "bias"))


def is_repatched(patcher: Patcher) -> bool:
    """Whether weights can change within a run."""
    return bool(patcher.hook_patches or patcher.weight_wrapper_patches)


def streams_unrounded(settings: Settings, patcher: Patcher, name: str, layer: Layer) -> bool:
    """Whether a modulation layer always streams, since ComfyUI then keeps its LoRA out of fp8."""
    if settings.mode != "8bit" or not patcher.is_dynamic() or not is_patched(patcher, name):
        return False
    stored = storage(layer, dynamic=True)
    return stored is not None and stored.dtype in FP8_TYPES


def place(
    settings: Settings, patcher: Patcher, holder: Patcher, roles: Iterable[tuple[str, Role]], modulation: list[str]
) -> Placement:
    if settings.mode == "exact" or not settings.native_kernels or is_repatched(patcher):
        return Placement()
    if probes.native_refusal(patcher.load_device, patcher.model.get_dtype_inference()):
        return Placement()
    model = patcher.model.diffusion_model
    formats = _formats(patcher, roles) if settings.mode == "8bit" else {}
    copies = eight_bit.copies_for(patcher, formats, holder) if formats else None
    if not patcher.is_dynamic():
        return Placement(copies)

    replaced = [model.get_submodule(name) for name in formats]
    needed = patcher.model_size() - _size(replaced) + (copies.patcher.model_size() if copies else 0)
    if needed + WORKING_MEMORY < _room(patcher.load_device) or patcher.injections:
        patched = [name for name in modulation if is_patched(patcher, name)]
        modulation = [name for name in patched if streams_unrounded(settings, patcher, name, model.get_submodule(name))]
    tabled = [model.get_submodule(name) for name in modulation]
    _evict(patcher, replaced + tabled)
    return Placement(copies, (*replaced, *tabled), _size(tabled))


def _formats(patcher: Patcher, roles: Iterable[tuple[str, Role]]) -> dict[str, Format]:
    gpu, formats = card(patcher.load_device), {}
    swapped = tuple(key.removeprefix("diffusion_model").lstrip(".") for key in patcher.object_patches)
    for name, role in roles:
        layer = patcher.model.diffusion_model.get_submodule(name)
        stored = storage(layer, patcher.is_dynamic())
        if stored is None or layer.in_features % ROTATION_GROUP or name.startswith(swapped):
            continue
        format, copy = precision.choose("8bit", stored, role, is_patched(patcher, name), gpu)
        if format and copy:
            formats[name] = format
    return formats


def _size(layers: Iterable[Layer]) -> int:
    return sum(layer.weight.numel() * stored.dtype.itemsize for layer in layers if (stored := storage(layer, True)))


def _room(device: torch.device) -> int:
    """What this model could have if ComfyUI evicted all others."""
    loaded: list[Any] = [model for model in comfy.model_management.loaded_models() if model.load_device == device]
    free = comfy.model_management.get_free_memory(device) - comfy.model_management.extra_reserved_memory()
    return int(free + sum(model.loaded_size() for model in loaded))


def _evict(patcher: Patcher, layers: list[Layer]) -> None:
    """An earlier run may have left these on the card. Dynamic VRAM cannot evict single layers, so all go, once."""
    if any(map(was_loaded, layers)):
        patcher.partially_unload(patcher.offload_device, 1e32)
        for layer in layers:
            layer._v_signature = None
