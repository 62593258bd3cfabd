"""Has dynamic VRAM give a model's layers their addresses block by block.

It keeps the lowest addresses on the card, and hands those to the largest layers. On a small card every block would so
stream its attention layers, and none could replay a graph.
"""

import inspect
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any
from weakref import WeakSet

import torch

from . import overrides
from .reloading import require_whole_load
from .types import BaseModel, Layer, Patcher

# Addresses are never given back, so each model is put in order once.
_in_order: WeakSet[BaseModel] = WeakSet()


def staging_in_order(patcher: Patcher, layers: Sequence[Layer]) -> overrides.Override:
    """Other modules keep ComfyUI's order, and come before `layers`."""
    if patcher.model in _in_order or not _can_order(patcher):
        return nullcontext()
    _forget_addresses(patcher, layers)
    require_whole_load(patcher)
    load, places = patcher.load, {id(layer): place for place, layer in enumerate(layers, 2)}

    def load_in_order(device_to: torch.device, *args: Any, **kwargs: Any) -> None:
        # An entry holds its module, and starts with the first sort key: whether the module is large.
        entries = patcher._load_list(for_dynamic=True, default_device=device_to)
        ranked = [(next((places[id(x)] for x in entry if id(x) in places), entry[0]), *entry[1:]) for entry in entries]
        with overrides.only_listed(patcher, ranked):
            load(device_to, *args, **kwargs)
        _in_order.add(patcher.model)

    return overrides.load_replaced(patcher, load_in_order)


def _can_order(patcher: Patcher) -> bool:
    known = ["for_dynamic", "default_device"]
    return hasattr(patcher, "_load_list") and list(inspect.signature(patcher._load_list).parameters) == known


def _forget_addresses(patcher: Patcher, layers: Sequence[Layer]) -> None:
    """For a model that stock has staged. The next load gives new ones to the layers that have none."""
    if staged := [layer for layer in layers if "_v" in vars(layer)]:
        patcher.partially_unload(patcher.offload_device, 1e32)
        for layer in staged:
            del vars(layer)["_v"]
            vars(layer)["_v_signature"] = None
