"""Weights in 16 or 32 bits."""

from dataclasses import dataclass

import torch

from ....kernels.formats import Format, Weight
from ...host.layers import Operations, describe
from ...host.types import Layer
from ..matmul import Matmuls, Product
from .comfy_layer import ComfyLayer, multiply_in_16_bits
from .protocol import Choice, LayerUse


@dataclass(frozen=True)
class Dense(ComfyLayer):
    dtype: torch.dtype
    protected: bool = False  # a quantised file has left this layer in 16 bits, presumably for a reason
    stock_is_dense = True
    supports_encoder = True

    @classmethod
    def recognise(cls, layer: Layer, dynamic: bool) -> "Dense | None":
        stored = describe(layer, dynamic)
        if stored is None or stored.layout or stored.dtype.itemsize == 1:
            return None
        return cls(stored.dtype, protected=stored.operations is Operations.MIXED)

    def choose(self, use: LayerUse) -> Choice:
        if not use.wants_8_bits or self.protected:
            return Choice()
        return Choice(Format.FP8 if use.card.kind.product == "fp8" else Format.ROTATED_INT8, copy=True)

    def multiply(self, matmuls: Matmuls, product: Product, layer: Layer, weight: Weight) -> None:
        multiply_in_16_bits(matmuls, product, layer, matmuls.widened(product, weight) if weight.lora else weight)
