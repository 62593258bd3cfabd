"""Where weights are: pins the resident ones for a graph, and keeps chosen ones off the card."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from .layers import Layer, has_functions, is_quantized
from .overrides import overriding


class Pinned:
    """Keeps layers where they are until the `with` block ends. It moves no weight.

    `addresses` is None unless all of them are on the card, patched and ready. `streamed` then tells a layer that
    has no room there from one that has only not been loaded yet.
    """

    def __init__(self, layers: Sequence[Layer], device: torch.device) -> None:
        self._layers, self._device = layers, device
        self._pins: list[tuple[Any, int, int]] = []
        self.addresses: tuple[int, ...] | None = None
        self.streamed = False

    def __enter__(self) -> "Pinned":
        addresses: list[int] = []
        for layer in self._layers:
            if has_functions(layer):
                self.streamed = True
                return self
            found = self._fault(layer) if "_v" in vars(layer) else self._locate(layer)
            if not found:
                return self
            addresses += found
        self.addresses = tuple(addresses)
        return self

    def __exit__(self, *exception: object) -> None:
        for vbar, address, size in self._pins:
            vbar.unpin(address, size)

    def _fault(self, layer: Layer) -> list[int]:
        """Under dynamic VRAM a layer has a fixed address, and a signature that changes when its pages do."""
        vbar, address, size = layer._v
        signature = vbar.fault(address, size)
        if signature is None:
            self.streamed = True
            return []
        self._pins.append(layer._v)
        return [address] if layer._v_signature is not None and bytes(signature) == bytes(layer._v_signature) else []

    def _locate(self, layer: Layer) -> list[int]:
        weight, bias = layer._parameters["weight"], layer._parameters.get("bias")
        parts = [weight._qdata, weight._params.scale] if is_quantized(weight) else [weight]
        parts += [] if bias is None else [bias]
        self.streamed = any(part.device != self._device for part in parts)
        return [] if self.streamed else [part.data_ptr() for part in parts]


def is_streamed(layer: Layer, device: torch.device) -> bool:
    with Pinned([layer], device) as pinned:
        return pinned.streamed


class _NoRoom:
    """An address range whose faults all fail, which is ComfyUI's cue to stream a layer instead of keeping it."""

    def fault(self, address: int, size: int) -> None:
        return None


def kept_off_card(layers: Iterable[Layer]) -> AbstractContextManager[None]:
    """Has an effect under dynamic VRAM only."""
    return overriding("_v", ((layer, (_NoRoom(), *layer._v[1:])) for layer in layers if "_v" in vars(layer)))


def was_loaded(layer: Layer) -> bool:
    return getattr(layer, "_v_signature", None) is not None
