"""Stock's product with an int8 convrot weight. comfy-kitchen rotates and quantises the input, in its own rounding."""

import functools
import importlib
from typing import Any

from torch import Tensor

from ...kernels.formats import ROTATION_GROUP, Format, Quantized, Weight
from .layers import has_functions
from .types import Layer


@functools.cache
def _kitchen(module: str = "") -> Any:
    return importlib.import_module(f"comfy_kitchen{module}")


def multiplies_in_8_bits(layer: Layer) -> bool:
    """For an int8 layer. Otherwise stock widens the weight first."""
    return not (has_functions(layer) or getattr(layer, "comfy_force_cast_weights", False))


def quantized_as_stock(x: Tensor, activation: str | None) -> Quantized:
    """It is comfy-kitchen's CUDA code, so only a comparison with `stock_product` shows that stock uses it too."""
    quantize = _kitchen(".backends.cuda").quantize_int8_rowwise_convrot64
    data, scale = quantize(x.flatten(0, 1).contiguous(), ROTATION_GROUP, input_act=activation)
    return Quantized(data.view(*x.shape[:2], -1), scale.view(x.shape[:2]), Format.ROTATED_INT8)


def stock_product(x: Tensor, weight: Weight, activation: str | None) -> Tensor:
    product: Tensor = _kitchen().int8_linear(
        x, weight.data, weight.scale, None, x.dtype, convrot=True, input_act=activation
    )
    return product
