"""A GGUF weight to 16 bits, plus its LoRA, for products that keep 16-bit activations."""

from __future__ import annotations

from torch import Tensor

from . import low_rank
from .backend import Refusal, jit, launch, tl
from .formats import Weight
from .gguf_types import Packing, load_eights, packed_refusal, unpacked
from .low_rank import add_to_weights
from .operation import Operation, chunk_of, half_refusal

PLAIN_TILE, LORA_TILE = (2, 1024), (64, 128)


def reference(weight: Weight, packing: Packing, out: Tensor) -> None:
    values = unpacked(weight.data, packing)
    out.copy_(values if weight.lora is None else values + weight.lora.product())


def refusal(weight: Weight, packing: Packing, out: Tensor) -> Refusal | None:
    if refused := half_refusal(out) or packed_refusal(weight.data, packing):
        return refused
    if len(out) % LORA_TILE[0] or not out.is_contiguous():
        return Refusal(f"the weight is not a contiguous multiple of {LORA_TILE[0]} rows")
    return None


@jit()
def _unpack(
    stored: tl.tensor, stored_row: tl.tensor, out: tl.tensor, width: tl.tensor,
    down: tl.tensor, up: tl.tensor, lora_scale: tl.tensor, rank: tl.tensor,
    TYPE: tl.constexpr, VALUES: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    top, left = tl.program_id(1) * ROWS, tl.program_id(0) * COLUMNS
    # Given a matrix of addresses, Triton would send a warp's threads down a column, each to a cache line of its own.
    place = 8 * tl.arange(0, ROWS * COLUMNS // 8)
    values = load_eights(stored + (top + place // COLUMNS) * stored_row, left + place % COLUMNS, TYPE, VALUES, SIZE)
    values = tl.reshape(values, (ROWS, COLUMNS))
    row, column = top + tl.arange(0, ROWS)[:, None], left + tl.arange(0, COLUMNS)[None, :]
    if down is not None:
        values = add_to_weights(values, down, up, lora_scale, rank, row, column, width)
    tl.store(out + row * width + column, values.to(out.dtype.element_ty))


def native(weight: Weight, packing: Packing, out: Tensor) -> None:
    (rows, width), stored = out.shape, weight.data.view(packing.dtype)
    (height, widest), warps = (PLAIN_TILE, 4) if weight.lora is None else (LORA_TILE, 8)
    columns = chunk_of(width, widest)
    launch(
        _unpack, (width // columns, rows // height), stored, stored.stride(0), out, width,
        *low_rank.operands(weight.lora), *packing[:3], height, columns, num_warps=warps,
    )  # fmt: skip


unpack = Operation("gguf_unpack", reference, refusal, native)
