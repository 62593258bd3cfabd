"""Decides, before ComfyUI loads a model, which of its layers get 8-bit copies and which stay off the card."""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import comfy.model_management
import torch

from ...kernels import probes
from ...kernels.backend import card
from ...kernels.formats import FP8_TYPES, ROTATION_GROUP, Format
from ..host.layers import Layer, storage
from ..host.modules import swapped_names
from ..host.residency import was_loaded
from ..host.version import Patcher, compute_dtype, submodule
from ..linear import copies as eight_bit
from ..linear import decision as precision
from ..linear.decision import Role
from ..settings import Settings

WORKING_MEMORY = 2 * 2**30  # the arena, the modulation table and ComfyUI's own margin


class Placement(NamedTuple):
    copies: eight_bit.Copies | None = None
    off_card: tuple[Layer, ...] = ()  # replaced by a copy, or needed only for a new timestep
    modulation_bytes: int = 0  # how much of that is modulation


class Survey(NamedTuple):
    """The part of a placement that free memory has no bearing on."""

    copies: eight_bit.Copies | None
    replaced: list[Layer]
    modulation: list[Layer]
    unrounded: list[Layer]
    needed: int  # bytes of VRAM for all weights


# A MODEL keeps its copies alive for as long as ComfyUI caches it.
_surveys: WeakKeyDictionary[Any, dict[Hashable, Survey]] = WeakKeyDictionary()


def is_patched(patcher: Patcher, name: str) -> bool:
    return f"diffusion_model.{name}.weight" in patcher.patches or f"diffusion_model.{name}.bias" in patcher.patches


def is_repatched(patcher: Patcher) -> bool:
    """Whether weights can change within a run."""
    return bool(patcher.hook_patches or patcher.weight_wrapper_patches)


def streams_unrounded(settings: Settings, patcher: Patcher, name: str, layer: Layer) -> bool:
    """Whether a modulation layer always streams, since ComfyUI then keeps its LoRA out of fp8."""
    if settings.mode != "8bit" or not patcher.is_dynamic() or not is_patched(patcher, name):
        return False
    stored = storage(layer, dynamic=True)
    return stored is not None and stored.dtype in FP8_TYPES


def place(settings: Settings, patcher: Patcher, holder: Patcher, runner: Any) -> Placement:
    """`holder` is the MODEL that is sampled, which differs from `patcher` for a multi-GPU clone."""
    if settings.mode == "exact" or not settings.native_kernels or is_repatched(patcher):
        return Placement()
    if probes.native_refusal(patcher.load_device, compute_dtype(patcher)):
        return Placement()
    key = (patcher.patches_uuid, patcher.load_device, settings.mode)
    surveys = _surveys.setdefault(holder, {})
    survey = surveys[key] = surveys.get(key) or _survey(settings, patcher, runner)
    if not patcher.is_dynamic():
        return Placement(survey.copies)
    fits = survey.needed + WORKING_MEMORY < _room(patcher.load_device)
    tabled = survey.unrounded if fits else survey.modulation
    _evict(patcher, survey.replaced + tabled)
    return Placement(survey.copies, (*survey.replaced, *tabled), _size(tabled))


def _survey(settings: Settings, patcher: Patcher, runner: Any) -> Survey:
    if any(key.startswith("diffusion_model") for key in patcher.object_patches_backup):
        patcher.unpatch_model(unpatch_weights=False)  # they may be a sibling's; the coming load applies our own
    model = patcher.model.diffusion_model
    converts = settings.mode == "8bit" and not patcher.injections  # bypass LoRAs call the original layers
    formats = _formats(patcher, runner.layer_roles(model)) if converts else {}
    copies = eight_bit.copies_for(patcher, formats) if formats else None
    replaced = [submodule(model, name) for name in formats]
    needed = patcher.model_size() - _size(replaced) + (copies.patcher.model_size() if copies else 0)
    modulation = {name: submodule(model, name) for name in runner.modulation_layers(model)}
    unrounded = [layer for name, layer in modulation.items() if streams_unrounded(settings, patcher, name, layer)]
    return Survey(copies, replaced, list(modulation.values()), unrounded, needed)


def _formats(patcher: Patcher, roles: Iterable[tuple[str, Role]]) -> dict[str, Format]:
    gpu, formats = card(patcher.load_device), {}
    swapped = [f"{name}." if name else "" for name in swapped_names(patcher)]
    for name, role in roles:
        layer = submodule(patcher.model.diffusion_model, name)
        stored = storage(layer, patcher.is_dynamic())
        replaced = any(f"{name}.".startswith(other) or other.startswith(f"{name}.") for other in swapped)
        if stored is None or layer.in_features % ROTATION_GROUP or replaced:
            continue
        format, copy = precision.choose("8bit", stored, role, is_patched(patcher, name), gpu)
        if format and copy:
            formats[name] = format
    return formats


def _size(layers: Iterable[Layer]) -> int:
    return sum(layer.weight.numel() * stored.dtype.itemsize for layer in layers if (stored := storage(layer, True)))


def _room(device: torch.device) -> int:
    """What this model could have if ComfyUI evicted all others."""
    known: list[Any] = comfy.model_management.loaded_models()  # None stands for one that another pack has leaked
    loaded = [model for model in known if model is not None and model.load_device == device]
    free = comfy.model_management.get_free_memory(device) - comfy.model_management.extra_reserved_memory()
    return int(free + sum(model.loaded_size() for model in loaded))


def _evict(patcher: Patcher, layers: list[Layer]) -> None:
    """An earlier run may have left these on the card. Dynamic VRAM cannot evict single layers, so all go, once."""
    if any(map(was_loaded, layers)):
        patcher.partially_unload(patcher.offload_device, 1e32)
        for layer in layers:
            layer._v_signature = None
