"""A weight to 16 bits, times its scale and plus its LoRA, for products that keep 16-bit activations."""

from __future__ import annotations

import torch
from torch import Tensor

from . import low_rank
from .backend import Refusal, jit, launch, tl
from .epilogue import has_row_scales
from .formats import FP8_TYPES, Weight, as_bits, decode
from .low_rank import add_to_weights
from .operation import Operation, ceil_div, half_refusal

PLAIN_TILE, LORA_TILE = (1, 4096), (64, 128)


def reference(weight: Weight, out: Tensor) -> None:
    if weight.lora is not None:
        out.copy_(weight.widened() + weight.lora.product())
    else:
        out.copy_(weight.data if weight.scale is None else weight.widened())


def refusal(weight: Weight, out: Tensor) -> Refusal | None:
    if refused := half_refusal(out):
        return refused
    if weight.data.dtype not in (*FP8_TYPES, torch.int8, out.dtype):
        return Refusal("the weight is neither in 8 bits nor of the input's type")
    if not (weight.data.is_contiguous() and out.is_contiguous()):
        return Refusal("the weight is not contiguous")
    if weight.lora is not None and any(size % tile for size, tile in zip(out.shape, LORA_TILE, strict=True)):
        return Refusal("the weight is not a multiple of {} by {}".format(*LORA_TILE))
    return None


@jit()
def _upcast(
    stored: tl.tensor, scale: tl.tensor, out: tl.tensor, width: tl.tensor,
    down: tl.tensor, up: tl.tensor, lora_scale: tl.tensor, rank: tl.tensor,
    ROW_SCALES: tl.constexpr, INTEGER: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    values = tl.load(stored + row * width + column, column < width)
    values = (values if INTEGER else decode(values)).to(tl.float32)
    if scale is not None:
        values *= tl.load(scale + row * ROW_SCALES)
    if down is not None:
        values = add_to_weights(values, down, up, lora_scale, rank, row, column, width)
    tl.store(out + row * width + column, values.to(out.dtype.element_ty), column < width)


def native(weight: Weight, out: Tensor) -> None:
    (rows, width), tile = weight.data.shape, PLAIN_TILE if weight.lora is None else LORA_TILE
    launch(
        _upcast, (ceil_div(width, tile[1]), rows // tile[0]), as_bits(weight.data), weight.scale, out, width,
        *low_rank.operands(weight.lora), has_row_scales(weight), weight.data.dtype == torch.int8, *tile,
    )  # fmt: skip


upcast = Operation("weight_upcast", reference, refusal, native)
