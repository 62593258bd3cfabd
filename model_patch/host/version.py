"""Whether this ComfyUI has what we call, and calls us as we expect. This module imports in any ComfyUI."""

import importlib
import inspect
from collections.abc import Collection
from types import ModuleType

from ...kernels.advice import UPDATE
from ...kernels.backend import Refusal

UPDATE_BOTH = "Update both ComfyUI and Qwen Fast."

NEEDED = {
    "comfy.lora": ["calculate_weight"],
    "comfy.model_management": ["throw_exception_if_processing_interrupted", "get_free_memory", "loaded_models"],
    "comfy.model_patcher": ["LowVramPatch"],
    "comfy.ops": ["cast_bias_weight", "uncast_bias_weight"],
    "comfy.ldm.modules.attention": ["attention_pytorch"],
}


def version_refusal() -> Refusal | None:
    """Refuses a newer ComfyUI that has dropped something that we would call in mid-run."""
    for name, symbols in NEEDED.items():
        try:
            module = importlib.import_module(name)
        except ImportError:
            module = ModuleType(name)
        if refusal := missing_from(module, *symbols):
            return refusal
    return None


def missing_from(module: ModuleType, *symbols: str) -> Refusal | None:
    for symbol in symbols:
        if not hasattr(module, symbol):
            return Refusal(f"this ComfyUI has no {module.__name__}.{symbol}", UPDATE_BOTH)
    return None


def argument_refusal(given: Collection[str], known: Collection[str]) -> Refusal | None:
    if unknown := [name for name in given if name not in known]:
        return Refusal(f"ComfyUI passes an unknown argument, {', '.join(unknown)}", UPDATE)
    return None


def has_loading_functions() -> bool:
    """Whether Qwen Fast Loader can have a model built from weights that it has read itself."""
    import comfy.sd
    import comfy.utils

    build = getattr(comfy.sd, "load_diffusion_model_state_dict", None)
    takes = inspect.signature(build).parameters.keys() if build else set()
    return hasattr(comfy.utils, "convert_old_quants") and takes >= {"metadata", "disable_dynamic"}
