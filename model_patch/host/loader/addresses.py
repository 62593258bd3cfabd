"""Gives a model's layers their addresses block by block, for the length of a run.

Dynamic VRAM keeps the lowest addresses on the card, and hands those to the largest layers. On a small card every block
would so stream its attention layers, and need a slot. A model has no more addresses than the card has
memory, so we only rearrange those that ComfyUI gave out. After the run it finds them as it left them.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ....kernels.operation import round_up
from .. import prefetch
from ..types import BaseModel, Layer, Patcher
from .contract import require
from .reloading import are_same, load_markers

Place = tuple[Any, int, int]  # ComfyUI's `_v`: the model's address range, an address in it, and a size
CONTENTS = ("_v_signature", "_v_weight", "_v_bias")  # by which ComfyUI knows that a layer's pages hold its weights
ALIGNMENT = 4096  # a multiple of ComfyUI's
CLAIM_STEP = 2**27  # bytes: less than a block


class _LastRun(NamedTuple):
    """What the last run left in the pages."""

    layout: Hashable
    load: tuple[object, ...]
    contents: list[dict[str, object]]


_last_run: WeakKeyDictionary[BaseModel, _LastRun] = WeakKeyDictionary()


class Addresses:
    """Made before the run's load, which would hide that another has come since our last."""

    def __init__(self, patcher: Patcher) -> None:
        self._patcher, last_run = patcher, _last_run.pop(patcher.model, None)
        self._last_run = last_run if last_run and are_same(last_run.load, load_markers(patcher)) else None
        self._places: dict[Layer, Place] = {}

    @contextmanager
    def rearranged(self, last: Sequence[Layer]) -> Iterator[None]:
        """`last` get the highest addresses, in their order. The other layers keep ComfyUI's order."""
        model = self._patcher.model
        originals: dict[Layer, Place] = {layer: vars(layer)["_v"] for layer in model.modules() if "_v" in vars(layer)}
        pages = _range_of(originals)
        self._places = ours = _rearranged(originals, last)
        places = tuple((id(layer), *place[1:]) for layer, place in ours.items())
        last_run, layout = self._last_run, (model.current_weight_patches_uuid, places)
        if last_run and last_run.layout == layout and not any(map(_was_filled, originals)):
            contents = last_run.contents
        else:
            contents = [{} for _ in ours]
            pages.free_memory(pages.loaded_size())
            pages.prioritize()  # which also lifts the ceiling that freeing has set
        for (layer, place), held in zip(ours.items(), contents, strict=True):
            _move(layer, place, held)
        try:
            yield
        finally:
            prefetch.undo_partial_fetches(model)  # while the layers have the addresses that were pinned
            contents = [_move(layer, originals[layer], {}) for layer in ours]
            _last_run[model] = _LastRun(
                (model.current_weight_patches_uuid, places), load_markers(self._patcher), contents
            )

    def claim(self, layers: Iterable[Layer]) -> None:
        """Maps the pages of `layers`, which are in the order of their addresses, for as long as the card has room.

        The layers run in another order. Left to that, high ones would take the room, and be evicted in mid-step.
        """
        places = [self._places[layer] for layer in layers if layer in self._places]
        if not places:
            return
        (pages, first, _), (_, last, size) = places[0], places[-1]
        for start in range(first, last + size, CLAIM_STEP):
            step = min(CLAIM_STEP, last + size - start)
            if pages.fault(start, step) is None:
                return
            pages.unpin(start, step)


def _range_of(places: dict[Layer, Place]) -> Any:
    require(places, "its layers have no addresses")
    names = {name for layer in places for name in vars(layer) if name.startswith("_v_")}
    require("_v_signature" in names and names <= set(CONTENTS), f"its layers have {', '.join(sorted(names))}")
    ranges = {pages for pages, _, _ in places.values()}
    require(len(ranges) == 1, "its layers have addresses in several ranges")
    return ranges.pop()


def _rearranged(originals: dict[Layer, Place], last: Sequence[Layer]) -> dict[Layer, Place]:
    """Each layer keeps the room that it has up to the next, and so its alignment."""
    layers = sorted(originals, key=lambda layer: originals[layer][1])
    room = {layer: originals[after][1] - originals[layer][1] for layer, after in pairwise(layers)}
    pages, _, size = originals[layers[-1]]
    room[layers[-1]] = round_up(size, ALIGNMENT)
    require(all(room[layer] >= originals[layer][2] for layer in layers), "its layers share addresses")
    rank, first = {layer: rank for rank, layer in enumerate(last)}, originals[layers[0]][1]
    layers.sort(key=lambda layer: rank.get(layer, -1))
    starts = accumulate((room[layer] for layer in layers), initial=first)
    return {layer: (pages, start, originals[layer][2]) for layer, start in zip(layers, starts, strict=False)}


def _was_filled(layer: Layer) -> bool:
    return any(vars(layer).get(name) is not None for name in CONTENTS)


def _move(layer: Layer, place: Place, contents: dict[str, object]) -> dict[str, object]:
    """Returns what it held at its old place."""
    attributes = vars(layer)
    old = {name: attributes.pop(name) for name in CONTENTS if name in attributes}
    attributes.update({"_v": place, "_v_signature": None} | contents)
    return old
