"""`residual + gate * update`, bit-equal to eager PyTorch in both of its rounding forms."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .backend import Refusal, jit, launch, tl
from .operation import Operation, ceil_div, half_refusal


class Gated(NamedTuple):
    """A branch's output on its way into the residual stream."""

    update: Tensor  # [B, S, D]
    gate: Tensor  # broadcasts to it: full [B, S, D], row [B or 1, 1, D] or token [B, S, 1]
    round_product: bool = False  # `a + b * c` rounds twice, `addcmul` once


def reference(residual: Tensor, branch: Gated, out: Tensor) -> None:
    if branch.round_product:
        torch.add(residual, branch.gate * branch.update, out=out)
    else:
        torch.addcmul(residual, branch.gate, branch.update, out=out)


def refusal(residual: Tensor, branch: Gated, out: Tensor) -> Refusal | None:
    if refused := half_refusal(residual, branch.update, branch.gate, out):
        return refused
    if residual.ndim != 3 or not residual.shape == branch.update.shape == out.shape:
        return Refusal("the residual and the update are not both [batch, rows, width]")
    return None


@jit()
def add_gated(residual: tl.tensor, update: tl.tensor, gate: tl.tensor, round_product: tl.tensor) -> tl.tensor:
    # A product of two halves is exact in fp32, so it makes no difference whether the sum absorbs it.
    product = gate.to(tl.float32) * update.to(tl.float32)
    product = tl.where(round_product != 0, product.to(residual.dtype).to(tl.float32), product)
    return (residual.to(tl.float32) + product).to(residual.dtype)


@jit("rows", "round_product")
def _residual_gate(
    residual: tl.tensor, residual_batch: tl.tensor, residual_row: tl.tensor, residual_column: tl.tensor,
    update: tl.tensor, update_batch: tl.tensor, update_row: tl.tensor, update_column: tl.tensor,
    gate: tl.tensor, gate_batch: tl.tensor, gate_row: tl.tensor, gate_column: tl.tensor,
    out: tl.tensor, out_batch: tl.tensor, out_row: tl.tensor, out_column: tl.tensor,
    rows: tl.tensor, width: tl.tensor, round_product: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    tiles_across = tl.cdiv(width, COLUMNS)
    row = (tl.program_id(0) // tiles_across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (tl.program_id(0) % tiles_across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    batch = tl.program_id(1).to(tl.int64)
    inside = (row < rows) & (column < width)
    total = add_gated(
        tl.load(residual + batch * residual_batch + row * residual_row + column * residual_column, inside),
        tl.load(update + batch * update_batch + row * update_row + column * update_column, inside),
        tl.load(gate + batch * gate_batch + row * gate_row + column * gate_column, inside),
        round_product,
    )
    tl.store(out + batch * out_batch + row * out_row + column * out_column, total, inside)


def native(residual: Tensor, branch: Gated, out: Tensor) -> None:
    batch, rows, width = residual.shape
    tile = (2, 1024) if residual.stride(2) == 1 else (64, 64)  # a square tile reads a transposed residual in runs
    operands = (residual, branch.update, branch.gate.expand_as(residual), out)
    strided = [part for tensor in operands for part in (tensor, *tensor.stride())]
    grid = (ceil_div(rows, tile[0]) * ceil_div(width, tile[1]), batch)
    launch(_residual_gate, grid, *strided, rows, width, int(branch.round_product), *tile)


residual_gate = Operation("residual_gate", reference, refusal, native)
