"""Recognises ComfyUI's own code, and anything else that a fast path would run past without a word."""

import functools
import importlib
from collections.abc import Collection, Mapping
from types import FunctionType, ModuleType
from typing import Any

from torch import nn

from ..kernels.backend import Refusal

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
            return Refusal(f"this ComfyUI has no {module.__name__}.{symbol}", "Update both ComfyUI and Qwen Fast.")
    return None


def family(model: nn.Module) -> str | None:
    """By the exact class: other architectures, and other packs' models, subclass these."""
    return FAMILIES.get(type(model).__name__)


@functools.cache
def _is_own_function(cls: type, name: str, function: Any) -> bool:
    source = getattr(function, "__globals__", {}).get("__name__")  # `functools.wraps` cannot disguise this
    return any(vars(base).get(name) is function and base.__module__ == source for base in cls.__mro__)


def is_own_method(owner: object, name: str, method: Any = None) -> bool:
    """Whether a method is still the one in its class's source, with no replacement on the instance or the class."""
    method = method or getattr(owner, name)
    cls: type = type(owner)
    return getattr(method, "__self__", None) is owner and _is_own_function(cls, name, method.__func__)


def is_watched(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def is_plain(module: nn.Module, packages: tuple[str, ...] = ("comfy.", "torch.")) -> bool:
    return type(module).__module__.startswith(packages) and is_own_method(module, "forward") and not is_watched(module)


def submodule(module: Any, name: str) -> Any:
    """`get_submodule` at a fifth of the cost; a run looks up a thousand layers."""
    for step in name.split("."):
        module = module._modules[step]
    return module


def structure_refusal(block: nn.Module, forward: Any, layers: Collection[nn.Module], home: str) -> Refusal | None:
    """Refuses a block that another pack has changed. Its linear `layers` may be anything, since we can call those."""
    fix = "Remove the node that patches it, or set Qwen Speed Mode to off."
    if type(block).__module__ != home or not is_own_method(block, "forward", forward):
        return Refusal("another node pack has replaced the block's forward", fix)
    for name, member in vars(type(block)).items():
        helper = isinstance(member, FunctionType) and name not in ("__init__", "forward")
        if helper and not is_own_method(block, name):
            return Refusal(f"another node pack has replaced the block's {name}", fix)
    waiting = list(block._modules.items())
    for name, module in waiting:
        if module is None or module in layers:
            continue
        if module._modules:
            waiting += [(f"{name}.{inner}", child) for inner, child in module._modules.items()]
        if type(module) is not nn.ModuleList and not is_plain(module, ("comfy.", "torch.", home)):
            return Refusal(f"another node pack has replaced or hooked {name} in the block", fix)
    return None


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
