"""What a network gave for the last few pictures. It is kept in RAM, with the pixels that gave it."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..host.memory import may_lock_pages

MAX_PICTURES = 8
MAX_BYTES = 256 * 2**20


class _Offloaded(NamedTuple):
    values: Tensor  # in RAM
    device: torch.device  # where they were


class _Entry(NamedTuple):
    key: Hashable
    pixels: Tensor
    result: object
    size: int


class PictureCache:
    def __init__(self) -> None:
        self._entries: list[_Entry] = []  # the last used comes first
        self._used = 0  # by this encoding

    def find(self, key: Hashable, pixels: Tensor) -> Any:
        """A copy of the result, or None. `key` is all that it depends on besides the pixels."""
        pixels = pixels.cpu()
        for age, entry in enumerate(self._entries):
            if entry.key == key and entry.pixels.dtype == pixels.dtype and torch.equal(entry.pixels, pixels):
                self._entries.insert(0, self._entries.pop(age))
                self._used += age >= self._used
                return _mapped(entry.result, _Offloaded, _restore)
        return None

    def put(self, key: Hashable, pixels: Tensor, result: object) -> None:
        sizes = [pixels.nbytes]

        def offload(tensor: Tensor) -> _Offloaded:
            sizes.append(tensor.nbytes)
            values = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda and may_lock_pages())
            return _Offloaded(values.copy_(tensor, non_blocking=values.is_pinned()), tensor.device)

        offloaded = _mapped(result, Tensor, offload)
        self._entries.insert(0, _Entry(key, pixels.to("cpu", copy=True), offloaded, sum(sizes)))
        self._used += 1

    def trim(self) -> None:
        """Ends an encoding. Its own pictures stay whatever their size, since the negative prompt has them too."""
        while len(self._entries) > self._used and (
            len(self._entries) > MAX_PICTURES or sum(entry.size for entry in self._entries) > MAX_BYTES
        ):
            self._entries.pop()
        self._used = 0


def _restore(offloaded: _Offloaded) -> Tensor:
    """The copy into RAM may still be under way, but it is on the same stream as this one."""
    return offloaded.values.to(offloaded.device, copy=True, non_blocking=offloaded.values.is_pinned())


def _mapped(tree: object, leaf: type, function: Callable[[Any], object]) -> object:
    if isinstance(tree, leaf):
        return function(tree)
    if isinstance(tree, dict):
        return {key: _mapped(value, leaf, function) for key, value in tree.items()}
    return type(tree)(_mapped(value, leaf, function) for value in tree) if isinstance(tree, list | tuple) else tree
