"""A LoRA beside its weight: the product `x Aᵀ`, and the two ways in which other kernels add the rest."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .backend import Refusal, card, jit, launch, tl
from .formats import FP8_TYPES, RANK_STEP, LowRank, Quantized, as_bits, decode_as
from .operation import Operation, ceil_div, half_refusal, rows_refusal

ROWS, RANKS, DEPTH = 64, 64, 128
HOPPER_DEPTH = 256  # for 8-bit inputs; other cards lack the shared memory
STEP: Any = None if tl is None else tl.constexpr(RANK_STEP)


def reference(x: Tensor | Quantized, lora: LowRank, out: Tensor) -> None:
    """`out` is [B, S, parts * R]. Each part covers its own span of the input's columns, and they add up to `x Aᵀ`.

    Few rows fill few processors, so parts let more of them work.
    """
    rows, parts = x.widened() if isinstance(x, Quantized) else x.float(), out.shape[-1] // lora.rank
    down = lora.down.float().unflatten(1, (parts, -1))
    out.copy_((torch.einsum("bspk,rpk->bspr", rows.unflatten(-1, (parts, -1)), down) * lora.scale).flatten(-2))


def refusal(x: Tensor | Quantized, lora: LowRank, out: Tensor) -> Refusal | None:
    data, parts = x.data if isinstance(x, Quantized) else x, out.shape[-1] // lora.rank
    if refused := half_refusal(out, lora.down) or rows_refusal(data):
        return refused
    if data.shape[-1] % (parts * DEPTH) or not out.is_contiguous():
        return Refusal(f"the input's width is not a multiple of {parts * DEPTH}")
    return None


@jit("x_scale", "x_scale_batch", "rows")
def _project_down(
    x: tl.tensor, x_batch: tl.tensor, x_row: tl.tensor, x_scale: tl.tensor, x_scale_batch: tl.tensor,
    down: tl.tensor, scale: tl.tensor, out: tl.tensor,
    rows: tl.tensor, rank: tl.tensor, depth: tl.tensor, span: tl.tensor,
    FP8: tl.constexpr, ROWS: tl.constexpr, RANKS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    parts, batch = depth // span, tl.program_id(2).to(tl.int64)
    part = tl.program_id(1) % parts
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    term = tl.program_id(1) // parts * RANKS + tl.arange(0, RANKS)[None, :]
    # Beyond the edges the last row and term are read again, which is faster than masking, and then not stored.
    x += batch * x_batch + tl.minimum(row, rows - 1) * x_row + part * span + tl.arange(0, DEPTH)[None, :]
    down += tl.minimum(term, rank - 1) * depth + part * span + tl.arange(0, DEPTH)[:, None]
    total = tl.zeros((ROWS, RANKS), tl.float32)
    for start in range(0, span, DEPTH):
        tokens, factor = tl.load(x + start), tl.load(down + start)
        total = tl.dot(decode_as(tokens, factor.dtype) if FP8 else tokens.to(factor.dtype), factor, total)
    total *= tl.load(scale + term, term < rank)
    if x_scale is not None:
        total *= tl.load(x_scale + batch * x_scale_batch + row, row < rows)
    out += ((batch * rows + row) * parts + part) * rank + term
    tl.store(out, total.to(out.dtype.element_ty), (row < rows) & (term < rank))


def native(x: Tensor | Quantized, lora: LowRank, out: Tensor) -> None:
    data, x_scale = x[:2] if isinstance(x, Quantized) else (x, None)
    (batch, rows, depth), parts = data.shape, out.shape[-1] // lora.rank
    deep = card(out.device).hopper and data.itemsize == 1 and depth // parts % HOPPER_DEPTH == 0
    step, stages = HOPPER_DEPTH if deep else DEPTH, 4 if data.itemsize == 1 else 3
    launch(
        _project_down, (ceil_div(rows, ROWS), parts * ceil_div(lora.rank, RANKS), batch),
        as_bits(data), *data.stride()[:2], x_scale, 0 if x_scale is None else x_scale.stride(0),
        lora.down, lora.scale, out, rows, lora.rank, depth, depth // parts,
        data.dtype in FP8_TYPES, ROWS, RANKS, step, num_stages=stages,
    )  # fmt: skip


project_down = Operation("lora", reference, refusal, native)


@jit()
def add_to_weights(
    weights: tl.tensor, down: tl.tensor, up: tl.tensor, scale: tl.tensor, rank: tl.tensor,
    row: tl.tensor, column: tl.tensor, width: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Adds `B A` to a tile of fp32 weights. `row` is [rows, 1] and `column` [1, columns], both within the matrix."""
    for start in range(0, rank, STEP):
        term = start + tl.arange(0, STEP)
        left = tl.load(up + row * rank + term[None, :])
        left = (left * tl.load(scale + term)[None, :]).to(left.dtype)
        weights = tl.dot(left, tl.load(down + term[:, None] * width + column), weights)
    return weights


def operands(lora: LowRank | None) -> tuple[Tensor | None, Tensor | None, Tensor | None, int]:
    """What `add_to_weights` takes after the tile."""
    return (None, None, None, 0) if lora is None else (lora.down, lora.up, lora.scale, lora.rank)
