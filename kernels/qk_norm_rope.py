"""Per-head RMSNorm and RoPE on Q and K, in place; optionally packs a cached K/V prefix in the same launch."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .backend import Refusal, jit, launch, tl
from .formats import FP8_TYPES, as_bits, decode
from .norm_modulate import quarters
from .operation import Operation, chunk_of, half_refusal, rows_refusal

HEAD_WIDTH = 128


def rotate_pairs(x: Tensor, table: Tensor) -> Tensor:
    """RoPE in eager PyTorch, in the table's precision, on [B, H, S, 128]."""
    first, second = x.to(table.dtype).unflatten(-1, (-1, 1, 2)).unbind(-1)
    return torch.addcmul(table[..., 0] * first, table[..., 1], second).flatten(-2).to(x.dtype)


class Rope(NamedTuple):
    table: Tensor  # [B or 1, S, 64, 2, 2]: a rotation matrix for each token and pair
    eager: Callable[[Tensor, Tensor], Tensor] = rotate_pairs  # what the reference applies
    half_fma: bool = False  # round the second product and fuse the first in 16 bits, as comfy-kitchen's CUDA code does


class HeadNorms(NamedTuple):
    """RMSNorm weights, which plain fp8 files store in fp8."""

    q: Tensor
    k: Tensor
    eps: float


class Prefix(NamedTuple):
    """Cached keys and values, and the rows of the joint buffers that they go to. All are [B, P, H * 128]."""

    k: Tensor
    v: Tensor
    k_out: Tensor
    v_out: Tensor


def reference(q: Tensor, k: Tensor, norms: HeadNorms, rope: Rope, prefix: Prefix | None = None) -> None:
    """`q` and `k` are [B, S, H * 128]."""
    for x, weight in ((q, norms.q), (k, norms.k)):
        heads = x.unflatten(-1, (-1, weight.numel())).transpose(1, 2)
        normed = torch.nn.functional.rms_norm(heads.contiguous(), weight.shape, weight.to(x.dtype), norms.eps)
        heads.copy_(rope.eager(normed, rope.table.unsqueeze(1)))
    if prefix is not None:
        prefix.k_out.copy_(prefix.k)
        prefix.v_out.copy_(prefix.v)


def refusal(q: Tensor, k: Tensor, norms: HeadNorms, rope: Rope, prefix: Prefix | None = None) -> Refusal | None:
    operands = (q, k, *(weight for weight in norms[:2] if weight.dtype not in FP8_TYPES), *(prefix or ()))
    if refused := half_refusal(*operands) or rows_refusal(*operands):
        return refused
    if norms.q.numel() != HEAD_WIDTH:
        return Refusal(f"heads are {norms.q.numel()} wide, and the kernel takes {HEAD_WIDTH}")
    if rope.table.shape[1:] != (q.shape[1], HEAD_WIDTH // 2, 2, 2) or rope.table.stride()[2:] != (4, 2, 1):
        return Refusal("the RoPE table has an unknown layout")
    if prefix and [x.stride() for x in prefix[1:]] != [prefix.k.stride(), k.stride(), k.stride()]:
        return Refusal("keys and values differ in layout")
    return None


@jit()
def _half_fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """One rounding. Going through fp32 would round twice, which changes about one value in a million."""
    code: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;" if a.dtype == tl.bfloat16 else "fma.rn.f16x2 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(code, "=r,r,r,r", [a, b, c], dtype=a.dtype, is_pure=True, pack=2)


@jit()
def _combine(a: tl.tensor, first: tl.tensor, b: tl.tensor, second: tl.tensor, HALF_FMA: tl.constexpr) -> tl.tensor:
    """`a * first + b * second`, in the precision of `a` and `b`."""
    if HALF_FMA:
        total = _half_fma(a, first, (b.to(tl.float32) * second.to(tl.float32)).to(a.dtype))
    else:
        rounded = (a.to(tl.float32) * first.to(tl.float32)).to(a.dtype).to(tl.float32)
        total = tl.fma(b.to(tl.float32), second.to(tl.float32), rounded).to(first.dtype)
    return total


@jit()
def _norm_rope(
    x: tl.tensor, weight: tl.tensor, matrix: tl.tuple, eps: tl.tensor, HEADS: tl.constexpr, HALF_FMA: tl.constexpr
) -> tl.tensor:
    # Squares add up as in PyTorch's CUDA RMSNorm: four neighbours in turn, then 32 lanes at distances 16 down to 1.
    wide = x.to(tl.float32)
    squares = quarters(tl.reshape(wide * wide, (HEADS, 32, 2, 2)))
    total = squares[0] + squares[1] + squares[2] + squares[3]
    for level in tl.static_range(5):
        total = tl.sum(tl.reshape(total, (HEADS, 2, 16 >> level)), 1)
    normed = (decode(weight).to(tl.float32) * (tl.rsqrt(total * (1.0 / 128) + eps) * wide)).to(x.dtype)
    first, second = tl.split(tl.reshape(normed, (HEADS, 64, 2)))
    real = _combine(matrix[0], first, matrix[1], second, HALF_FMA)
    imaginary = _combine(matrix[2], first, matrix[3], second, HALF_FMA)
    return tl.reshape(tl.join(real, imaginary), (HEADS, 128))


@jit()
def _load_matrices(table: tl.tensor, across: tl.tensor, HEADS: tl.constexpr) -> tl.tuple:
    """A thread holds four pairs of a head, and loads their 16 entries itself, so that threads exchange nothing."""
    at = table + across // 8 * 16 + across % 8
    entries = tl.join(tl.reshape(tl.load(at), (HEADS, 16, 8)), tl.reshape(tl.load(at + 8), (HEADS, 16, 8)))
    return quarters(tl.reshape(tl.permute(entries, 0, 1, 3, 2), (HEADS, 64, 2, 2)))


@jit("rows")
def _qk_norm_rope(
    q: tl.tensor, q_batch: tl.tensor, q_row: tl.tensor, k: tl.tensor, k_batch: tl.tensor, k_row: tl.tensor,
    table: tl.tensor, table_batch: tl.tensor, table_row: tl.tensor,
    q_weight: tl.tensor, k_weight: tl.tensor, eps: tl.tensor, rows: tl.tensor,
    cached_k: tl.tensor, cached_v: tl.tensor, k_out: tl.tensor, v_out: tl.tensor,
    cached_batch: tl.tensor, cached_row: tl.tensor,
    GROUPS: tl.constexpr, HEADS: tl.constexpr, HALF_FMA: tl.constexpr,
) -> None:  # fmt: skip
    row, batch = (tl.program_id(0) // GROUPS).to(tl.int64), tl.program_id(1).to(tl.int64)
    across = tl.broadcast_to(tl.arange(0, 128)[None, :], (HEADS, 128))
    column = (tl.program_id(0) % GROUPS * HEADS + tl.arange(0, HEADS)[:, None]) * 128 + across
    if row < rows:
        q_at, k_at = q + batch * q_batch + row * q_row + column, k + batch * k_batch + row * k_row + column
        queries, keys = tl.load(q_at), tl.load(k_at)
        matrix = _load_matrices(table + batch * table_batch + row * table_row, across, HEADS)
        queries = _norm_rope(queries, tl.load(q_weight + across), matrix, eps, HEADS, HALF_FMA)
        keys = _norm_rope(keys, tl.load(k_weight + across), matrix, eps, HEADS, HALF_FMA)
        tl.store(q_at, queries)
        tl.store(k_at, keys)
    elif cached_k is not None:
        source = batch * cached_batch + (row - rows) * cached_row + column
        target = batch * k_batch + (row - rows) * k_row + column
        old_keys, old_values = tl.load(cached_k + source), tl.load(cached_v + source)
        tl.store(k_out + target, old_keys)
        tl.store(v_out + target, old_values)


def native(q: Tensor, k: Tensor, norms: HeadNorms, rope: Rope, prefix: Prefix | None = None) -> None:
    batch, rows, width = q.shape
    heads = chunk_of(width // HEAD_WIDTH, 8)
    groups = width // HEAD_WIDTH // heads
    table = rope.table.expand(batch, -1, -1, -1, -1)
    packing = (*prefix, *prefix.k.stride()[:2]) if prefix else (None, None, None, None, 0, 0)
    launch(
        _qk_norm_rope, ((rows + (prefix.k.shape[1] if prefix else 0)) * groups, batch),
        q, *q.stride()[:2], k, *k.stride()[:2], table, *table.stride()[:2],
        as_bits(norms.q), as_bits(norms.k), norms.eps, rows, *packing,
        groups, heads, rope.half_fma and table.dtype == q.dtype, num_warps=max(heads // 4, 1), enable_fp_fusion=False,
    )  # fmt: skip


qk_norm_rope = Operation("qk_norm_rope", reference, refusal, native)
