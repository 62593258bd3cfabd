"""Weights in int8, rotated or not. Stock multiplies these in 8 bits too, so every mode does."""

from dataclasses import dataclass

import torch

from ....kernels.formats import ROTATION_GROUP, Format, Weight
from ...host.layers import INT8_LAYOUT, describe
from ...host.types import Layer
from ..matmul import Matmuls, Product
from .comfy_layer import ComfyLayer, multiply_in_16_bits
from .protocol import Choice, LayerUse

FORMATS = {None: Format.INT8, ROTATION_GROUP: Format.ROTATED_INT8}  # by the columns that are rotated together


@dataclass(frozen=True)
class Int8(ComfyLayer):
    stock_input: Format
    dtype = torch.int8
    stock_is_dense = False
    stock_quantizes_input = True

    @classmethod
    def recognise(cls, layer: Layer, dynamic: bool) -> "Int8 | None":
        stored = describe(layer, dynamic)
        if stored is None or stored.layout != INT8_LAYOUT or stored.full_precision:
            return None
        return cls(FORMATS[stored.rotation]) if stored.rotation in FORMATS else None

    def choose(self, use: LayerUse) -> Choice:
        return Choice(self.stock_input)

    def multiply(self, matmuls: Matmuls, product: Product, layer: Layer, weight: Weight) -> None:
        """Goes by the weight and not by the decision, as ComfyUI may load or offload the layer within a run."""
        if weight.data.dtype == torch.int8:
            matmuls.in_8_bits(product, weight, self.stock_input)
        else:
            multiply_in_16_bits(matmuls, product, layer, weight)
