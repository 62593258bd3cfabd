"""The hooks that other nodes put into a forward's options, and the attention that the user has chosen."""

from collections.abc import Callable, Collection

import comfy.ldm.modules.attention
import comfy.model_management
from torch import Tensor

from ...kernels.backend import Refusal
from .types import Options

ATTENTION_OVERRIDE = "optimized_attention_override"


def hook_names(options: Options) -> list[str]:
    """Patches by their name, and block replacements as `patches_replace.dit`."""
    patches = [name for name, hooks in options.get("patches", {}).items() if hooks]
    return patches + [f"patches_replace.{name}" for name, hooks in options.get("patches_replace", {}).items() if hooks]


def hook_refusal(options: Options, honoured: Collection[str]) -> Refusal | None:
    if others := [name for name in hook_names(options) if name not in honoured]:
        return Refusal(f"the fast block cannot honour the hook {', '.join(others)}", "Remove the node that adds it.")
    return None


def user_chose_attention(stock_attention: Callable[..., Tensor], options: Options) -> bool:
    """By a flag, which replaces the function that stock calls, or by a node, which overrides it."""
    return stock_attention is not comfy.ldm.modules.attention.attention_pytorch or ATTENTION_OVERRIDE in options


def attention_may_use_fp16(options: Options) -> bool:
    return bool(comfy.model_management.sage_attention_enabled()) or ATTENTION_OVERRIDE in options
