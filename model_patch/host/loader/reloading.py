"""Skips ComfyUI's pass over all layers for a model that is already staged.

Under dynamic VRAM that pass runs before every sampling, and takes 0.1 to 0.3 s for the 20B model. It attaches LoRAs
and uploads the smallest weights anew, so it changes nothing if the same patcher made the last one.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from .. import overrides
from ..layers import is_quantized
from ..types import Patcher
from .contract import Contract

WATCHED_MODULES = 100
LARGEST_READ = 4096  # values

_staged: WeakKeyDictionary[Patcher, tuple[object, ...]] = WeakKeyDictionary()
_reload_is_noop: dict[type, bool] = {}  # by the patcher's class: whether a repeated pass was seen to change nothing


def load_markers(patcher: Patcher) -> tuple[object, ...]:
    """Any clone's load makes new backups, which all clones share, and an unload removes them."""
    return getattr(patcher.model, "current_weight_patches_uuid", None), *patcher.backup.values()


def _markers(patcher: Patcher) -> tuple[object, ...]:
    swapped = (module for name, module in patcher.object_patches.items() if name.startswith("diffusion_model"))
    return patcher.patches_uuid, patcher.load_device, *load_markers(patcher), *swapped


def are_same(before: Sequence[object], now: Sequence[object]) -> bool:
    return len(before) == len(now) and all(a is b for a, b in zip(before, now, strict=True))


def _outline(value: object) -> object:
    """Enough of an attribute to tell a load that does real work from one that makes equal objects anew.

    A tensor is never read here: dynamic VRAM leaves views of evicted pages on the layers, and reading one aborts.
    """
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.device
    if isinstance(value, list | tuple):
        return [_outline(item) for item in value]
    return value if isinstance(value, int | float | str | None) else type(value)


def _contents(weight: Tensor | None) -> object:
    """Parameters and buffers always have memory of their own. The pass uploads the small ones."""
    if weight is None or weight.numel() > LARGEST_READ or weight.is_meta or is_quantized(weight):
        return _outline(weight)
    return _outline(weight), weight.float().nan_to_num().tolist()


def _snapshot(patcher: Patcher) -> list[object]:
    """The blocks are all alike, so those at both ends stand for the rest."""
    modules = list(patcher.model.modules())
    return [
        (
            {name: _outline(value) for name, value in vars(module).items()},
            {name: _contents(weight) for name, weight in (module._parameters | module._buffers).items()},
        )
        for module in modules[:WATCHED_MODULES] + modules[-WATCHED_MODULES:]
    ]


def loading_once(patcher: Patcher) -> overrides.Override:
    """ComfyUI's own `load` still runs, with no layers to visit, so its priorities and callbacks stay as they are.

    Another ComfyUI may do real work in that pass, so the first one that could be skipped runs, and is watched.
    """
    load, owner = patcher.load, type(patcher)

    def load_what_changed(*args: Any, **kwargs: Any) -> None:
        unchanged, before, old = False, None, []
        with Contract().checked():  # without a verdict, the pass runs
            staged = are_same(_staged.pop(patcher, ()), _markers(patcher)) and not kwargs.get("dirty")
            if staged and owner not in _reload_is_noop:
                before = _snapshot(patcher)
                old = [(module, dict(module._parameters)) for module in patcher.model.modules()]
            unchanged = staged and _reload_is_noop.get(owner, False)
        with overrides.no_layers_to_load(patcher) if unchanged else nullcontext():
            load(*args, **kwargs)
        with Contract().checked():
            if before is not None:
                _reload_is_noop[owner] = _snapshot(patcher) == before
                # The new parameters are equal to the old, which the graphs read.
                for module, parameters in old if _reload_is_noop[owner] else ():
                    module._parameters.update(parameters)
            _staged[patcher] = _markers(patcher)

    return overrides.load_replaced(patcher, load_what_changed) if overrides.can_skip_layers(patcher) else nullcontext()
