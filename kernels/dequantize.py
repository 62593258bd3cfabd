"""A weight in one of comfy-kitchen's layouts to 16 bits, plus its LoRA. A rotated one goes to int8, exactly."""

from __future__ import annotations

import torch
from torch import Tensor

from . import low_rank
from .backend import Refusal, jit, launch, tl
from .formats import Weight, rotate
from .kitchen_layouts import Layout, load_eights, operands, packed_refusal, unpacked
from .low_rank import add_to_weights
from .operation import Operation, chunk_of, half_refusal

PLAIN_TILE, LORA_TILE = (4, 1024), (64, 128)


def reference(weight: Weight, layout: Layout, out: Tensor) -> None:
    """In int8 it is still rotated, and lacks the rows' scales and the LoRA."""
    values = unpacked(weight, layout)
    if out.dtype != torch.int8:
        values = rotate(Weight(values, scale=weight.scale).widened()) if layout.rotated else values
        values = values if weight.lora is None else values + weight.lora.product()
    out.copy_(values)


def refusal(weight: Weight, layout: Layout, out: Tensor) -> Refusal | None:
    if layout.rotated != (out.dtype == torch.int8):
        return Refusal("the weight's type does not go with the input's")
    return packed_refusal(weight, layout) or (None if layout.rotated else half_refusal(out))


@jit()
def _dequantize(
    stored: tl.tensor, scale: tl.tensor, block_scale: tl.tensor, codebook: tl.tensor, out: tl.tensor, width: tl.tensor,
    down: tl.tensor, up: tl.tensor, lora_scale: tl.tensor, rank: tl.tensor,
    NAME: tl.constexpr, BITS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    top, left = tl.program_id(1) * ROWS, tl.program_id(0) * COLUMNS
    place = 8 * tl.arange(0, ROWS * COLUMNS // 8)
    rows, columns = top + place // COLUMNS, left + place % COLUMNS
    values = load_eights(stored, scale, block_scale, codebook, rows, columns, width, NAME, BITS, BLOCK)
    values = tl.reshape(values, (ROWS, COLUMNS))
    row, column = top + tl.arange(0, ROWS)[:, None], left + tl.arange(0, COLUMNS)[None, :]
    if out.dtype.element_ty == tl.int8:  # adding 1.5 * 2**23 rounds to an integer
        values = (tl.minimum(tl.maximum(values, -127.0), 127.0) + 12582912.0).to(tl.int32, bitcast=True)
    elif down is not None:
        values = add_to_weights(values, down, up, lora_scale, rank, row, column, width)
    tl.store(out + row * width + column, values.to(out.dtype.element_ty))


def native(weight: Weight, layout: Layout, out: Tensor) -> None:
    (rows, width), lora = out.shape, None if layout.rotated else weight.lora
    (height, widest), warps = (PLAIN_TILE, 4) if lora is None else (LORA_TILE, 8)
    columns = chunk_of(width, widest)
    launch(
        _dequantize, (width // columns, rows // height), *operands(weight, layout), out, width,
        *low_rank.operands(lora), *layout[:3], height, columns, num_warps=warps,
    )  # fmt: skip


dequantize = Operation("weight_upcast", reference, refusal, native)
