"""Whether weights are on the card, and keeps them there while a graph reads them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .layers import has_functions, is_patched_as_it_loads, own_tensors
from .types import Layer


class AddressRange(Protocol):
    """A model's virtual addresses under dynamic VRAM. Pages come and go, and the addresses stay."""

    def fault(self, address: int, size: int) -> bytes | None:
        """Pins the pages and returns a signature that changes when they do, or returns None if there is no room."""

    def unpin(self, address: int, size: int) -> None: ...


class WeightSource(NamedTuple):
    """A layer that a graph reads, and how to find its tensors when it has no address range."""

    layer: Layer
    tensors: Callable[[Layer], Sequence[Tensor]] = own_tensors
    extra_tensors: Sequence[Tensor] = ()  # tensors of our own that are read with it


class Pinned:
    """Keeps layers where they are until the `with` block ends. It moves no weight.

    `addresses` is None unless all of them are on the card, patched and ready. `streamed` then tells a layer that
    has no room there from one that has only not been loaded yet.
    """

    def __init__(self, sources: Sequence[WeightSource], device: torch.device) -> None:
        self.sources, self._device = sources, device
        self._pins: list[tuple[AddressRange, int, int]] = []
        self.addresses: tuple[int, ...] | None = None
        self.streamed = False

    def __enter__(self) -> "Pinned":
        addresses: list[int] = []
        ready = True
        for layer, tensors, extra_tensors in self.sources:
            if has_functions(layer) or (extra_tensors and extra_tensors[0].device != self._device):
                self.streamed = True
                return self
            found = self._fault(layer) if "_v" in vars(layer) else self._locate(tensors(layer))
            if self.streamed:
                return self
            ready = ready and bool(found)
            addresses += found
            for tensor in extra_tensors:
                addresses += tensor.data_ptr(), len(tensor)
        self.addresses = tuple(addresses) if ready else None
        return self

    def __exit__(self, *exception: object) -> None:
        for pages, address, size in self._pins:
            pages.unpin(address, size)

    def _fault(self, layer: Layer) -> list[int]:
        pages, address, size = place = vars(layer)["_v"]
        signature = pages.fault(address, size)
        if signature is None:
            self.streamed = True
            return []
        self._pins.append(place)
        filled = vars(layer)["_v_signature"]  # of the pages that ComfyUI last copied the weight into
        return [address] if filled is not None and bytes(signature) == bytes(filled) else []

    def _locate(self, tensors: Sequence[Tensor]) -> list[int]:
        self.streamed = any(tensor.device != self._device for tensor in tensors)
        return [] if self.streamed else [tensor.data_ptr() for tensor in tensors]


def is_streamed(sources: Sequence[WeightSource], device: torch.device) -> bool:
    with Pinned(sources, device) as pinned:
        return pinned.streamed


@contextmanager
def left_unloaded(layers: Iterable[Layer], device: torch.device) -> Iterator[None]:
    """Patched layers that are loaded inside will be loaded again by their next call.

    That call multiplies by the patched weight in 16 bits, and later ones by its rounding to the file's type.
    """
    unloaded = [layer for layer in layers if is_patched_as_it_loads(layer) and not _is_loaded(layer, device)]
    try:
        yield
    finally:
        for layer in unloaded:
            vars(layer)["_v_signature"] = None


def _is_loaded(layer: Layer, device: torch.device) -> bool:
    with Pinned([WeightSource(layer)], device) as pinned:
        return pinned.addresses is not None
