"""The 8-bit attention that ComfyUI brings: comfy-kitchen's kernel, and its bindings of that and of Sage."""

import importlib
import inspect
from collections.abc import Callable

import comfy.ldm.modules.attention
import torch
from torch import Tensor

from ...kernels.backend import Refusal
from .hooks import ATTENTION_OVERRIDE
from .types import Options

BINDINGS = ("attention_comfy_kitchen_int8", "attention_sage", "attention3_sage")
TOO_OLD = Refusal("this ComfyUI's comfy-kitchen has no int8 attention", "Update ComfyUI and its requirements.")
NOT_BUILT = Refusal(
    "comfy-kitchen's CUDA kernels do not load here", "Update the NVIDIA driver, and ComfyUI's requirements."
)


def int8_attention(device: torch.device) -> Callable[[Tensor, Tensor, Tensor], Tensor] | Refusal:
    """It takes and gives [B, H, S, D], reads its operands where they lie, and allocates its result."""
    try:
        kitchen = importlib.import_module("comfy_kitchen")
        kernel: Callable[..., Tensor] = kitchen.int8_attention
        return kernel if kitchen.int8_attention_is_available(device) else NOT_BUILT
    except (ImportError, AttributeError):
        return TOO_OLD


def keeps_no_inputs(stock: Callable[..., Tensor], options: Options) -> bool:
    """Whether the user's choice, by a flag or by ComfyUI's own node, is one of those bindings."""
    chosen = options.get(ATTENTION_OVERRIDE, stock)
    if inspect.isfunction(chosen) and chosen.__module__ == "comfy.model_patcher":  # that node's wrapper
        chosen = inspect.getclosurevars(chosen).nonlocals.get("optimized_attention", chosen)
    return any(chosen is getattr(comfy.ldm.modules.attention, name, None) for name in BINDINGS)
