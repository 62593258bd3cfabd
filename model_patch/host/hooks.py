"""The hooks that other nodes put into a forward's options, and the attention that the user has chosen."""

from collections.abc import Callable, Collection
from typing import Any

import comfy.ldm.modules.attention
import comfy.model_management
from torch import Tensor

from ...kernels.backend import Refusal
from .types import Options

ATTENTION_OVERRIDE = "optimized_attention_override"
REPLACEMENTS = "patches_replace.dit"
IGNORED_HOOK = (
    "attn1_output_patch"  # NAGuidance's. No Qwen block is known to read it, and the first-use check makes sure.
)


def hook_names(options: Options) -> list[str]:
    """Patches by their name, and block replacements as `patches_replace.dit`."""
    patches = [name for name, hooks in options.get("patches", {}).items() if hooks]
    return patches + [f"patches_replace.{name}" for name, hooks in options.get("patches_replace", {}).items() if hooks]


def hook_refusal(options: Options, honoured: Collection[str]) -> Refusal | None:
    if others := [name for name in hook_names(options) if name not in honoured and name != IGNORED_HOOK]:
        return Refusal(f"the fast block cannot honour the hook {', '.join(others)}", "Remove the node that adds it.")
    return None


def block_replacements(options: Options) -> dict[tuple[str, int], Callable[..., dict[str, Tensor]]]:
    return dict(options.get("patches_replace", {}).get("dit") or {})


def with_probe_hooks(options: Options) -> Options:
    """A copy for the first-use check, in which hooks inside the block give way to ones whose effect is plain to see.

    The user's own may keep state, fit only the whole picture, or do nothing at this step.
    """
    options = dict(options)
    if ATTENTION_OVERRIDE in options:
        options[ATTENTION_OVERRIDE] = _negated_attention
    if IGNORED_HOOK in hook_names(options):
        options["patches"] = options["patches"] | {IGNORED_HOOK: [lambda out, *args, **kwargs: -out]}
    return options


def _negated_attention(attend: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    return -attend(*args, **kwargs)


def user_chose_attention(stock_attention: Callable[..., Tensor], options: Options) -> bool:
    """By a flag, which replaces the function that stock calls, or by a node, which overrides it."""
    return stock_attention is not comfy.ldm.modules.attention.attention_pytorch or ATTENTION_OVERRIDE in options


def attention_may_use_fp16(options: Options) -> bool:
    return bool(comfy.model_management.sage_attention_enabled()) or ATTENTION_OVERRIDE in options
