"""The vision tower's results for the last few pictures. They are kept in RAM, with the pixels that gave them."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

MOST_PICTURES = 8
MOST_BYTES = 256 * 2**20


class _Parked(NamedTuple):
    values: Tensor  # in RAM
    device: torch.device  # where they were


class _Entry(NamedTuple):
    premises: Hashable
    pixels: Tensor
    result: object
    size: int


class Pictures:
    def __init__(self) -> None:
        self._entries: list[_Entry] = []  # the last used comes first

    def recall(self, premises: Hashable, pixels: Tensor) -> Any:
        """A copy of the result, or None. `premises` is all that it depends on besides the pixels."""
        pixels = pixels.cpu()
        for age, entry in enumerate(self._entries):
            if entry.premises == premises and entry.pixels.dtype == pixels.dtype and torch.equal(entry.pixels, pixels):
                self._entries.insert(0, self._entries.pop(age))
                return _mapped(entry.result, _Parked, lambda parked: parked.values.to(parked.device, copy=True))
        return None

    def keep(self, premises: Hashable, pixels: Tensor, result: object) -> None:
        sizes = [pixels.nbytes]

        def park(tensor: Tensor) -> _Parked:
            sizes.append(tensor.nbytes)
            return _Parked(tensor.to("cpu", copy=True), tensor.device)

        parked = _mapped(result, Tensor, park)
        if sum(sizes) <= MOST_BYTES:
            self._entries.insert(0, _Entry(premises, pixels.to("cpu", copy=True), parked, sum(sizes)))
        while len(self._entries) > MOST_PICTURES or sum(entry.size for entry in self._entries) > MOST_BYTES:
            self._entries.pop()


def _mapped(tree: object, leaf: type, function: Callable[[Any], object]) -> object:
    if isinstance(tree, leaf):
        return function(tree)
    if isinstance(tree, dict):
        return {key: _mapped(value, leaf, function) for key, value in tree.items()}
    return type(tree)(_mapped(value, leaf, function) for value in tree) if isinstance(tree, list | tuple) else tree
