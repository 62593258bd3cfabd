"""What follows the sum in our matrix products: scales, bias, a LoRA and GELU."""

from __future__ import annotations

import torch
from torch import Tensor

from .backend import PTX, jit, tl
from .formats import Quantized, Weight, decode


def linear(x: Tensor | Quantized, weight: Weight, out: Tensor, gelu: bool) -> None:
    """The reference for both matrix products."""
    rows = x.widened().to(out.dtype) if isinstance(x, Quantized) else x
    matrix = weight.data if weight.scale is None else weight.widened()
    bias = None if weight.bias is None else weight.bias.to(out.dtype)
    product = torch.nn.functional.linear(rows, matrix.to(out.dtype), bias)
    if weight.lora is not None and weight.lora.projected is not None:
        projected = weight.lora.projected.float().unflatten(-1, (-1, weight.lora.rank)).sum(-2)
        product = product + projected @ weight.lora.up.float().T
    out.copy_(torch.nn.functional.gelu(product, approximate="tanh") if gelu else product)


def has_row_scales(weight: Weight) -> int:
    return int(weight.scale is not None and weight.scale.numel() > 1)


@jit()
def finish(
    total: tl.tensor, x_scale: tl.tensor, weight_scale: tl.tensor, bias: tl.tensor, column: tl.tensor,
    ROW_SCALES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`x_scale` holds values and `column` indices, both shaped to broadcast against `total`.

    The scales come in comfy-kitchen's order, so that an int8 product has its bits.
    """
    total = total.to(tl.float32)
    if x_scale is not None:
        total *= x_scale
    if weight_scale is not None:
        total *= tl.load(weight_scale + column) if ROW_SCALES else tl.load(weight_scale)
    if bias is not None:
        total += decode(tl.load(bias + column)).to(tl.float32)
    return total


@jit()
def gelu_tanh(x: tl.tensor, ROUGH: tl.constexpr) -> tl.tensor:
    """ROUGH takes the card's tanh, good to 11 bits, for results that are about to be cut to 8."""
    inner = x * (0.7978845608028654 + 0.035677408136300125 * x * x)
    if ROUGH and PTX:
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [inner], tl.float32, True, 1)
        result = 0.5 * x * tanh + 0.5 * x
    else:
        result = x * tl.sigmoid(2 * inner)
    return result
