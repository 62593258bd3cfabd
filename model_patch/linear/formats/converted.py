"""Layers that mode `8bit` has converted itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ....kernels.formats import Format, Weight
from ...host import layers
from ...host.types import Layer
from ..matmul import Matmuls, Product
from .comfy_layer import ComfyLayer, multiply_in_16_bits
from .protocol import Choice, LayerUse, Rounding


class QuantizedCopy(Layer):
    """ComfyUI loads, streams and evicts a weight and a bias and no more, so `bias` starts with the row scales."""

    comfy_cast_weights = True

    def __init__(self, weight: Weight, format: Format) -> None:
        super().__init__()
        self.format = format
        self.out_features, self.in_features = weight.data.shape
        self.weight_function, self.bias_function = [], []
        self.weight = nn.Parameter(weight.data, requires_grad=False)
        parts = [part.float() for part in (weight.scale, weight.bias) if part is not None]
        self.bias = nn.Parameter(torch.cat(parts), requires_grad=False)


@dataclass(frozen=True)
class Converted(ComfyLayer):
    format: Format
    stock_is_dense = False

    @classmethod
    def recognise(cls, layer: Layer, dynamic: bool) -> "Converted | None":
        return cls(layer.format) if isinstance(layer, QuantizedCopy) else None

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.format.dtype

    def is_unmodified(self, layer: Layer) -> bool:
        return True  # no other pack knows of it

    def choose(self, use: LayerUse) -> Choice:
        return Choice(self.format)

    def weight_rounding(self, input_format: Format | None) -> Rounding:
        return Rounding.to(self.dtype)

    @contextmanager
    def fetch(self, layer: Layer, like: Tensor, requantize: bool) -> Iterator[Weight]:
        with layers.fetch(layer, like, requantize, cast=False) as packed:
            assert packed.bias is not None
            scale, bias = packed.bias[: layer.out_features], packed.bias[layer.out_features :]
            yield Weight(packed.data, bias if len(bias) else None, scale)

    def multiply(self, matmuls: Matmuls, product: Product, layer: Layer, weight: Weight) -> None:
        if product.input_format is None:  # 2.1's prefix keeps its input in 16 bits
            multiply_in_16_bits(matmuls, product, layer, matmuls.widened(product, weight))
        else:
            matmuls.in_8_bits(product, weight, self.format)
