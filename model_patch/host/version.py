"""What we know of ComfyUI: its models, the functions that we call, and its hooks and arguments."""

import importlib
from collections.abc import Collection, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ...kernels.backend import Refusal
from ..support import FIX

Patcher = Any  # comfy.model_patcher.ModelPatcher
Options = dict[str, Any]  # transformer_options

DUAL_STREAM, SINGLE_STREAM = "qwen_image", "qwen_image21"
FAMILIES = {"QwenImageTransformer2DModel": DUAL_STREAM, "QwenImage21Transformer2DModel": SINGLE_STREAM}
UPDATE = "Update Qwen Fast. If this stays, report it with the output of `qwen-fast doctor`."
GRADIENTS = Refusal("gradients are wanted, and the fast block has none")

NEEDED = {
    "comfy.lora": ["calculate_weight"],
    "comfy.model_management": ["throw_exception_if_processing_interrupted", "get_free_memory", "loaded_models"],
    "comfy.ops": ["cast_bias_weight", "uncast_bias_weight"],
    "comfy.quant_ops": ["QuantizedTensor"],
    "comfy.ldm.modules.attention": ["attention_pytorch"],
}


def version_refusal() -> Refusal | None:
    """Refuses a ComfyUI that lacks something we call."""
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
            return Refusal(f"this ComfyUI has no {module.__name__}.{symbol}", FIX)
    return None


def compute_dtype(patcher: Patcher) -> torch.dtype:
    """Right even before a load, when the shared modules may still carry a sibling's patches."""
    dtype: torch.dtype = patcher.get_model_object("manual_cast_dtype") or patcher.model.get_dtype()
    return dtype


def family(model: nn.Module) -> str | None:
    """By the exact class: other architectures, and other packs' models, subclass these."""
    return FAMILIES.get(type(model).__name__)


def submodule(module: Any, name: str) -> Any:
    """`get_submodule` at a fifth of the cost; a run looks up a thousand layers."""
    for step in name.split("."):
        module = module._modules[step]
    return module


def hook_names(options: Mapping[str, Any]) -> list[str]:
    """Patches by their name, and block replacements as `patches_replace.dit`."""
    patches = [name for name, hooks in options.get("patches", {}).items() if hooks]
    return patches + [f"patches_replace.{name}" for name, hooks in options.get("patches_replace", {}).items() if hooks]


def hook_refusal(options: Mapping[str, Any], honoured: Collection[str]) -> Refusal | None:
    if others := [name for name in hook_names(options) if name not in honoured]:
        return Refusal(f"the fast block cannot honour the hook {', '.join(others)}", "Remove the node that adds it.")
    return None


def argument_refusal(given: Collection[str], known: Collection[str]) -> Refusal | None:
    if unknown := [name for name in given if name not in known]:
        return Refusal(f"ComfyUI passes an unknown argument, {', '.join(unknown)}", UPDATE)
    return None
