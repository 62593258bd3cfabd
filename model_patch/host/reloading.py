"""Spares a model that is already staged ComfyUI's pass over all of its layers.

Under dynamic VRAM that pass runs before every sampling, and takes 0.1 to 0.3 s for the 20B model. It attaches LoRAs
and uploads the smallest weights anew, so it changes nothing if the same patcher made the last one.
"""

from contextlib import nullcontext
from typing import Any
from weakref import WeakKeyDictionary

from . import overrides
from .types import Patcher

_staged: WeakKeyDictionary[Patcher, tuple[object, ...]] = WeakKeyDictionary()


def _traces(patcher: Patcher) -> tuple[object, ...]:
    """Any clone's load makes new backups, which all clones share, and an unload removes them."""
    return (
        patcher.patches_uuid,
        patcher.model.current_weight_patches_uuid,
        patcher.load_device,
        *patcher.backup.values(),
    )


def _is_staged(patcher: Patcher) -> bool:
    before, now = _staged.get(patcher, ()), _traces(patcher)
    return len(before) == len(now) and all(a is b for a, b in zip(before, now, strict=True))


def loading_once(patcher: Patcher) -> overrides.Override:
    """ComfyUI's own `load` still runs, with no layers to visit, so its priorities and callbacks stay as they are."""
    load = patcher.load

    def load_what_changed(*args: Any, **kwargs: Any) -> None:
        unchanged = _is_staged(patcher) and not kwargs.get("dirty")
        _staged.pop(patcher, None)
        with overrides.no_layers_to_load(patcher) if unchanged else nullcontext():
            load(*args, **kwargs)
        _staged[patcher] = _traces(patcher)

    return overrides.load_replaced(patcher, load_what_changed) if overrides.can_skip_layers(patcher) else nullcontext()
