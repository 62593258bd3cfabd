"""An fp8 weight to 16 bits, times its scale, for products that keep 16-bit activations."""

from __future__ import annotations

from torch import Tensor

from .backend import Refusal, jit, launch, tl
from .epilogue import has_row_scales
from .formats import FP8_TYPES, Weight, as_bits, decode
from .operation import Operation, ceil_div, half_refusal

BLOCK = 4096


def reference(weight: Weight, out: Tensor) -> None:
    out.copy_(weight.data if weight.scale is None else weight.widened())


def refusal(weight: Weight, out: Tensor) -> Refusal | None:
    if refused := half_refusal(out):
        return refused
    if weight.data.dtype not in FP8_TYPES or not (weight.data.is_contiguous() and out.is_contiguous()):
        return Refusal("the weight is not contiguous fp8")
    return None


@jit()
def _upcast(
    stored: tl.tensor, scale: tl.tensor, out: tl.tensor, width: tl.tensor, ROW_SCALES: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = decode(tl.load(stored + row * width + column, column < width)).to(tl.float32)
    if scale is not None:
        values *= tl.load(scale + row * ROW_SCALES)
    tl.store(out + row * width + column, values.to(out.dtype.element_ty), column < width)


def native(weight: Weight, out: Tensor) -> None:
    rows, width = weight.data.shape
    row_scales = has_row_scales(weight)
    launch(_upcast, (rows, ceil_div(width, BLOCK)), as_bits(weight.data), weight.scale, out, width, row_scales, BLOCK)


upcast = Operation("weight_upcast", reference, refusal, native)
