"""What in a forward's options makes it a new kind of input, which an earlier verdict or prefix cannot stand for."""

from collections.abc import Hashable
from enum import Enum
from typing import Any
from uuid import UUID

import torch
from torch import Tensor

from ...kernels.backend import Refusal
from . import hooks, prefix
from .types import Options

# We act on these ourselves.
HONOURED = {"patches", "patches_replace", "wrappers", "callbacks", "prefetch_dynamic_vbars"}
HONOURED |= {hooks.ATTENTION_OVERRIDE, prefix.OPTIONS}
# ComfyUI notes these for hooks and wrappers. Many differ at each call, and no known block reads one.
KNOWN = HONOURED | {"sigmas", "sample_sigmas", "cond_or_uncond", "uuids", "multigpu_thread_device"}
KNOWN |= {"total_blocks", "block_type", "block_index", "reference_image_num_tokens", "easycache", "context_window"}

PLAIN_VALUES = (int, float, str, type(None), Enum, UUID, torch.dtype, torch.device)
MAX_ITEMS = 256
MAX_DEPTH = 4


class OptionKinds:
    """For one network. An option counts if we do not know it, or if stock has read it in a first-use check."""

    def __init__(self) -> None:
        self._read: set[str] = set()

    def watched(self, options: Options) -> Options:
        """A copy to hand to stock."""
        return _Watched(options, self._read)

    def of(self, options: Options) -> Hashable | Refusal:
        """Equal for two calls only if all that counts is. This is asked at every block."""
        kind = []
        for name, value in options.items():
            is_read = name in self._read and name not in HONOURED
            if is_read or name not in KNOWN:
                try:
                    kind.append((name, _frozen(value, is_read, MAX_DEPTH)))
                except _OpaqueError:
                    reason = f"ComfyUI's model reads the option {name}, which the fast block does not know"
                    return Refusal(reason, "Remove the node that adds it.")
        return frozenset(kind)


class _OpaqueError(Exception):
    """A value that matters, and could change unseen."""


def _frozen(value: object, is_read: bool, depth: int) -> Hashable:
    """Holds on to no object, since one may keep the model alive."""
    if isinstance(value, PLAIN_VALUES):
        return value
    if depth and isinstance(value, list | tuple | set | frozenset | dict) and len(value) <= MAX_ITEMS:
        items = value.items() if isinstance(value, dict) else value
        return tuple(_frozen(item, is_read, depth - 1) for item in items)
    if not is_read:
        return type(value).__qualname__
    if isinstance(value, Tensor) and value.numel() <= MAX_ITEMS:
        return value.shape, *value.flatten().tolist()
    raise _OpaqueError


class _Watched(dict[str, Any]):
    """Adds each name that is looked up to `read`."""

    def __init__(self, options: Options, read: set[str]) -> None:
        super().__init__(options)
        self._read = read

    def __getitem__(self, name: str) -> Any:
        self._read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return super().get(name, default)

    def copy(self) -> Options:
        return _Watched(self, self._read)
