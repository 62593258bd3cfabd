"""Gives a MODEL a mode. The clone carries only settings and two callbacks; the modules are never changed."""

from typing import Any

from torch import Tensor

from .families import family_of
from .host import cloning, sampling
from .host.patchers import network, samples_as_qwen_image
from .host.types import Executor, Guider, Patcher
from .report import records
from .run import Run
from .runtime.state import release_on_detach
from .settings import KEY, Settings

PATCHES = ("patches_uuid", "object_patches", "weight_wrapper_patches", "hook_patches", "injections", "model_options")
EXTENSIONS = ("wrappers", "callbacks", "additional_models")


class LostOverrideError(ValueError):
    """A clone of this MODEL would not behave as it does."""

    __module__ = "builtins"  # ComfyUI shows any other module first, and a node pack's is its folder's whole path


def with_settings(model: Patcher, settings: Settings) -> Patcher:
    if settings.mode != "off" and not samples_as_qwen_image(model) and family_of(network(model)) is None:
        raise ValueError(f"Qwen Speed Mode needs a Qwen-Image model, and this one is {type(model.model).__name__}.")
    clone = _clone(model, settings)
    records.record_origin(clone, settings.mode)
    return clone


def for_sampling(model: Patcher) -> Patcher:
    """The model if it has a mode. Else a clone in `fast`, the same one each time, or ComfyUI would reload it."""
    if model.get_attachment(KEY) is not None:
        return model
    outline = _outline([getattr(model, name, None) for name in (*PATCHES, *EXTENSIONS)])
    memo, seen = cloning.memo(model), (outline, cloning.instance_overrides(model))
    if memo.get("seen") != seen:  # some nodes patch their input in place
        fresh = _clone(model, Settings())
        fresh.parent = model.parent  # a cycle through `model` would keep the weights until a garbage collection
        memo.update(seen=seen, clone=fresh)
    clone: Patcher = memo["clone"]
    return clone


def _outline(value: object) -> object:
    """Nested dictionaries and lists, down to the identities of what they hold."""
    if isinstance(value, dict):
        return {key: _outline(inner) for key, inner in value.items()}
    return list(map(_outline, value)) if isinstance(value, list) else id(value)


def _clone(model: Patcher, settings: Settings) -> Patcher:
    clone = model.clone()
    _require_overrides(model, clone)
    clone.set_attachments(KEY, settings)
    sampling.wrap_sampling(clone, _sample)
    sampling.on_detach(clone, release_on_detach)
    return clone


def _require_overrides(model: Patcher, clone: Patcher) -> None:
    """A clone keeps another pack's callbacks but not its methods, and half of a pack can apply a LoRA twice."""
    if lost := sorted(set(cloning.instance_overrides(model)) - set(cloning.instance_overrides(clone))):
        raise LostOverrideError(
            f"An earlier node, such as a block swap, has replaced {', '.join(lost)} on this MODEL. A copy loses that, "
            "which can change the picture. Use this order: the loader, LoRAs, Qwen Speed Mode, that node, the sampler. "
            "For Qwen Speed Compare, bypass that node."
        )


def _sample(executor: Executor[Guider], *args: Any, **kwargs: Any) -> Tensor:
    guider = executor.class_obj
    return Run(guider.model_patcher.get_attachment(KEY), guider).sample(executor, *args, **kwargs)
