"""Attention for Hopper that needs no planning. cuDNN is faster, but first spends 40 ms or more on each new length."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .backend import INTERPRETED, Refusal, card, descriptor, jit, launch, tl
from .operation import Operation, ceil_div, half_refusal, rows_refusal
from .qk_norm_rope import HEAD_WIDTH

TILE = 128


def reference(q: Tensor, k: Tensor, v: Tensor, heads: int, out: Tensor) -> None:
    """All tensors are [B, S, H * 128]; keys and values may have more rows than the queries."""
    q, k, v, out = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (q, k, v, out))
    out.copy_(torch.nn.functional.scaled_dot_product_attention(q, k, v))


def refusal(q: Tensor, k: Tensor, v: Tensor, heads: int, out: Tensor) -> Refusal | None:
    if refused := half_refusal(q, k, v, out) or rows_refusal(q, k, v, out):
        return refused
    if not (INTERPRETED or card(q.device).hopper):
        return Refusal("the tiles need Hopper's shared memory")
    return None if q.shape[-1] == heads * HEAD_WIDTH else Refusal(f"heads are not {HEAD_WIDTH} wide")


@jit()
def _softmax_step(state: tl.tuple, scores: tl.tensor, values: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """One step of the online softmax, in base 2."""
    total, row_sum, row_max = state
    new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_max[:, None])
    decay = tl.exp2(row_max - new_max)
    row_sum = row_sum * decay + tl.sum(weights, 1)
    return tl.dot(weights.to(values.dtype), values, total * decay[:, None]), row_sum, new_max


@jit("keys")
def _attention(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, keys: tl.tensor, scale: tl.tensor, TILE: tl.constexpr
) -> None:
    top, left, batch = tl.program_id(0) * TILE, tl.program_id(1) * 128, tl.program_id(2)
    queries = q.load([batch, top, left]).reshape(TILE, 128)
    state = (
        tl.zeros((TILE, 128), tl.float32),
        tl.zeros((TILE,), tl.float32),
        tl.full((TILE,), float("-inf"), tl.float32),
    )
    last = (keys - 1) // TILE * TILE
    for start in range(0, last, TILE):
        scores = tl.dot(queries, k.load([batch, start, left]).reshape(TILE, 128).T)
        state = _softmax_step(state, scores, v.load([batch, start, left]).reshape(TILE, 128), scale)
    scores = tl.dot(queries, k.load([batch, last, left]).reshape(TILE, 128).T)
    scores = tl.where(last + tl.arange(0, TILE)[None, :] < keys, scores, float("-inf"))
    total, row_sum, _ = _softmax_step(state, scores, v.load([batch, last, left]).reshape(TILE, 128), scale)
    out.store([batch, top, left], (total / row_sum[:, None]).to(out.dtype).reshape(1, TILE, 128))


def native(q: Tensor, k: Tensor, v: Tensor, heads: int, out: Tensor) -> None:
    operands = [descriptor(x, 1, TILE, HEAD_WIDTH) for x in (q, k, v, out)]
    scale = math.log2(math.e) / math.sqrt(HEAD_WIDTH)
    grid = (ceil_div(q.shape[1], TILE), heads, len(q))
    launch(_attention, grid, *operands, k.shape[1], scale, TILE, num_warps=8, num_stages=3)


attention = Operation("attention", reference, refusal, native)
