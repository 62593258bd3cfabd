"""The text encoder's Q, K and V get their bias, and Q and K their RMSNorm, if any, and their rotation, in fp32.

A bias may be far larger than the product that it is added to. Rounding their sum to 16 bits would lose the product.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .backend import Refusal, jit, launch, tl
from .operation import Operation, ceil_div, half_refusal
from .residual_norm import Norm

HEADS, PAIRS = 8, 64  # for each program; one tile serves both towers, so there is one kernel to compile


def reference(qkv: Tensor, bias: Tensor, norm: Norm | None, table: Tensor, rotated: int, out: Tensor) -> None:
    """`qkv` and `out` are [S, H, D], and `bias` is [H, D]. A row of `table` has D/2 cosines, then as many sines.

    The first `rotated` heads each have a row in the norm's weight, and pair each value of their first half with one
    of their second.
    """
    heads = qkv + bias
    turned = heads[:, :rotated]
    if norm is not None:
        turned = torch.nn.functional.rms_norm(turned, turned.shape[-1:], eps=norm.eps) * norm.weight
    (first, second), (cos, sin) = turned.chunk(2, -1), table[:, None].chunk(2, -1)
    out.copy_(heads)
    out[:, :rotated] = torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def refusal(qkv: Tensor, bias: Tensor, norm: Norm | None, table: Tensor, rotated: int, out: Tensor) -> Refusal | None:
    if refused := half_refusal(qkv):
        return refused
    if not all(x.is_contiguous() for x in (qkv, bias, norm.weight if norm else bias, table, out)):
        return Refusal("an operand is not contiguous")
    return Refusal(f"heads are wider than {2 * PAIRS}") if qkv.shape[-1] > 2 * PAIRS else None


@jit("norms", "heads", "rotated", "pairs")
def _bias_rope(
    qkv: tl.tensor, bias: tl.tensor, weight: tl.tensor, eps: tl.tensor, norms: tl.tensor, table: tl.tensor,
    out: tl.tensor, heads: tl.tensor, rotated: tl.tensor, pairs: tl.tensor, HEADS: tl.constexpr, PAIRS: tl.constexpr,
) -> None:  # fmt: skip
    row, pair = tl.program_id(0).to(tl.int64), tl.arange(0, PAIRS)[None, :]
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    column, inside = head * 2 * pairs + pair, (head < heads) & (pair < pairs)
    place, turns = row * heads * 2 * pairs + column, inside & (head < rotated)
    first = tl.load(qkv + place, inside, 0.0).to(tl.float32) + tl.load(bias + column, inside, 0.0)
    second = tl.load(qkv + place + pairs, inside, 0.0).to(tl.float32) + tl.load(bias + column + pairs, inside, 0.0)
    if norms != 0:
        inverse = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / (2 * pairs) + eps)
        first *= tl.where(turns, inverse * tl.load(weight + column, turns), 1.0)
        second *= tl.where(turns, inverse * tl.load(weight + column + pairs, turns), 1.0)
    table += row * 2 * pairs + pair
    cos, sin = tl.load(table, pair < pairs), tl.load(table + pairs, pair < pairs)
    tl.store(out + place, tl.where(turns, first * cos - second * sin, first).to(out.dtype.element_ty), inside)
    tl.store(out + place + pairs, tl.where(turns, second * cos + first * sin, second).to(out.dtype.element_ty), inside)


def native(qkv: Tensor, bias: Tensor, norm: Norm | None, table: Tensor, rotated: int, out: Tensor) -> None:
    rows, heads, width = qkv.shape
    weight, eps = (norm.weight, norm.eps) if norm else (bias, 0.0)
    launch(
        _bias_rope, (rows, ceil_div(heads, HEADS)), qkv, bias, weight, eps, int(norm is not None), table, out,
        heads, rotated, width // 2, HEADS, PAIRS,
    )  # fmt: skip


bias_rope = Operation("bias_rope", reference, refusal, native)
