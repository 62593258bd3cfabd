"""The text encoder's Q, K and V get their bias, and Q and K their rotation, in fp32.

A bias may be far larger than the product that it is added to. Rounding their sum to 16 bits would lose the product.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .backend import Refusal, jit, launch, tl
from .operation import Operation, ceil_div, half_refusal

HEADS, PAIRS = 8, 64  # for each program; one tile serves both towers, so there is one kernel to compile


def reference(qkv: Tensor, bias: Tensor, table: Tensor, rotated: int, out: Tensor) -> None:
    """`qkv` and `out` are [S, H, D], and `bias` is [H, D]. A row of `table` has D/2 cosines, then as many sines.

    In the first `rotated` heads, each value of the first half is paired with one of the second.
    """
    out.copy_(qkv + bias)
    (first, second), (cos, sin) = out[:, :rotated].chunk(2, -1), table[:, None].chunk(2, -1)
    out[:, :rotated] = torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def refusal(qkv: Tensor, bias: Tensor, table: Tensor, rotated: int, out: Tensor) -> Refusal | None:
    if refused := half_refusal(qkv):
        return refused
    if not all(x.is_contiguous() for x in (qkv, bias, table, out)):
        return Refusal("an operand is not contiguous")
    return Refusal(f"heads are wider than {2 * PAIRS}") if qkv.shape[-1] > 2 * PAIRS else None


@jit("heads", "rotated", "pairs")
def _bias_rope(
    qkv: tl.tensor, bias: tl.tensor, table: tl.tensor, out: tl.tensor,
    heads: tl.tensor, rotated: tl.tensor, pairs: tl.tensor, HEADS: tl.constexpr, PAIRS: tl.constexpr,
) -> None:  # fmt: skip
    row, pair = tl.program_id(0).to(tl.int64), tl.arange(0, PAIRS)[None, :]
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    column, inside = head * 2 * pairs + pair, (head < heads) & (pair < pairs)
    place = row * heads * 2 * pairs + column
    first = tl.load(qkv + place, inside).to(tl.float32) + tl.load(bias + column, inside)
    second = tl.load(qkv + place + pairs, inside).to(tl.float32) + tl.load(bias + column + pairs, inside)
    table += row * 2 * pairs + pair
    cos, sin = tl.load(table, pair < pairs), tl.load(table + pairs, pair < pairs)
    tl.store(out + place, tl.where(head < rotated, first * cos - second * sin, first), inside)
    tl.store(out + place + pairs, tl.where(head < rotated, second * cos + first * sin, second), inside)


def native(qkv: Tensor, bias: Tensor, table: Tensor, rotated: int, out: Tensor) -> None:
    rows, heads, width = qkv.shape
    launch(_bias_rope, (rows, ceil_div(heads, HEADS)), qkv, bias, table, out, heads, rotated, width // 2, HEADS, PAIRS)


bias_rope = Operation("bias_rope", reference, refusal, native)
