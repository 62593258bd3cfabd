"""Gives a MODEL a mode. The clone carries only settings and two callbacks; the modules are never changed."""

from typing import Any
from weakref import WeakKeyDictionary

import comfy.model_base
from comfy.patcher_extension import CallbacksMP, WrappersMP

from .host import version as host
from .run import Run
from .runtime.state import find_engine
from .settings import KEY, Settings

PATCHES = ("patches_uuid", "object_patches", "weight_wrapper_patches", "hook_patches", "injections", "model_options")
EXTENSIONS = ("wrappers", "callbacks", "additional_models")

_default_clones: WeakKeyDictionary[Any, tuple[object, host.Patcher]] = WeakKeyDictionary()


def with_settings(model: host.Patcher, settings: Settings) -> host.Patcher:
    base = model.model
    related = isinstance(base, getattr(comfy.model_base, "QwenImage", ()))
    if settings.mode != "off" and not related and host.family(getattr(base, "diffusion_model", base)) is None:
        raise ValueError(f"Qwen Speed Mode needs a Qwen-Image model, and this one is {type(base).__name__}.")
    return _clone(model, settings)


def for_sampling(model: host.Patcher) -> host.Patcher:
    """The model if it has a mode. Else a clone in `fast`, the same one each time, or ComfyUI would reload it."""
    if model.get_attachment(KEY) is not None:
        return model
    outline = _outline([getattr(model, name, None) for name in (*PATCHES, *EXTENSIONS)])
    if model not in _default_clones or _default_clones[model][0] != outline:  # some nodes patch their input in place
        clone = _clone(model, Settings())
        clone.parent = model.parent  # a reference to `model` would keep this entry, and the weights, for ever
        _default_clones[model] = outline, clone
    return _default_clones[model][1]


def _outline(value: object) -> object:
    """Nested dictionaries and lists, down to the identities of what they hold."""
    if isinstance(value, dict):
        return {key: _outline(inner) for key, inner in value.items()}
    return list(map(_outline, value)) if isinstance(value, list) else id(value)


def _clone(model: host.Patcher, settings: Settings) -> host.Patcher:
    clone = model.clone()
    clone.set_attachments(KEY, settings)
    clone.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, KEY)
    clone.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, _sample)
    clone.remove_callbacks_with_key(CallbacksMP.ON_DETACH, KEY)
    clone.add_callback_with_key(CallbacksMP.ON_DETACH, KEY, _on_detach)
    return clone


def _sample(executor: Any, *args: Any, **kwargs: Any) -> Any:
    guider = executor.class_obj
    return Run(guider.model_patcher.get_attachment(KEY), guider).sample(executor, *args, **kwargs)


def _on_detach(patcher: host.Patcher, unloaded: bool) -> None:
    """ComfyUI also detaches a patcher to reload it, to load a sibling, and when any clone is deleted.

    A sibling without this callback would not tell us of the unload, so making way for one counts as an unload.
    """
    engine = find_engine(getattr(patcher.model, "diffusion_model", patcher.model))
    if engine is not None and not engine.running and (unloaded or engine.user == id(patcher)):
        engine.release()
