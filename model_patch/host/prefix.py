"""ComfyUI's own prefix cache for Qwen-Image 2.1, of which there are two designs.

One is made at the first forward, so it never exists under our loop. The other is a writable model that dynamic VRAM
sets up before the first step, whoever then runs.
"""

from contextlib import nullcontext
from typing import Any

from . import overrides
from .types import Options, Patcher

OPTIONS = "qwen_image21_cache"  # what the Qwen Image 2.1 Cache node sets


def cache_settings(options: Options) -> tuple[str, str]:
    """That node's device and precision."""
    chosen: dict[str, Any] = options.get(OPTIONS, {})
    return chosen.get("device", "auto"), chosen.get("dtype", "default")


def with_device(options: Options, device: str) -> Options:
    return options | {OPTIONS: options.get(OPTIONS, {}) | {"device": device}}


def stock_cache_disabled(patcher: Patcher) -> overrides.Override:
    return overrides.without_writable_model(patcher.model) if _is_writable(patcher) else nullcontext()


def for_fallback(patcher: Patcher, options: Options) -> Options:
    """With that cache disabled, stock recomputes the prefix at every step. Told where, it makes the other cache."""
    return with_device(options, "cpu") if _is_writable(patcher) and cache_settings(options)[0] == "auto" else options


def _is_writable(patcher: Patcher) -> bool:
    return patcher.is_dynamic() and hasattr(patcher.model, "get_writable_model")
