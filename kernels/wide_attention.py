"""Attention with one head of hundreds of channels, as in the VAE. That is too wide for flash attention and cuDNN.

cuBLAS makes the scores for some queries at a time, in fp32, and one kernel turns them into weights.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .backend import Refusal, jit, launch, tl
from .operation import Operation, half_refusal, round_up, rows_refusal

QUERIES = 2048  # at a time; fewer leave the second product too few tiles to fill a card
KEY_STEP = 64  # cuBLAS is slow on rows that are not aligned
CHUNK = 4096


def scratch_bytes(tokens: int) -> int:
    return min(tokens, QUERIES) * round_up(tokens, KEY_STEP) * (4 + 2)


def reference(q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
    """Each is (tokens, width)."""
    q, k, v = (x.contiguous()[None, None] for x in (q, k, v))
    out.copy_(torch.nn.functional.scaled_dot_product_attention(q, k, v)[0, 0])


def refusal(q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> Refusal | None:
    return half_refusal(q, k, v, out) or rows_refusal(q, k, v, out)


@jit("keys")
def _softmax(
    scores: tl.tensor, weights: tl.tensor, row_length: tl.tensor, keys: tl.tensor, scale: tl.tensor, CHUNK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64) * row_length
    peak, total = tl.full((), -float("inf"), tl.float32), tl.full((), 0.0, tl.float32)
    for start in range(0, row_length, CHUNK):
        key = start + tl.arange(0, CHUNK)
        score = tl.where(key < keys, tl.load(scores + row + key, key < row_length) * scale, -float("inf"))
        higher = tl.maximum(peak, tl.max(score))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(score - higher))
        peak = higher
    for start in range(0, row_length, CHUNK):
        key = start + tl.arange(0, CHUNK)
        score = tl.where(key < keys, tl.load(scores + row + key, key < row_length) * scale, -float("inf"))
        tl.store(
            weights + row + key, (tl.exp(score - peak) * (1 / total)).to(weights.dtype.element_ty), key < row_length
        )


def native(q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
    keys, width = k.shape
    k, v = (torch.nn.functional.pad(x, (0, 0, 0, round_up(keys, KEY_STEP) - keys)) for x in (k, v))
    for queries, result in zip(q.split(QUERIES), out.split(QUERIES), strict=True):
        scores = _product_in_fp32(queries, k.T)
        weights = torch.empty_like(scores, dtype=q.dtype)
        launch(_softmax, (len(queries),), scores, weights, len(k), keys, width**-0.5, CHUNK, num_warps=8)
        result.copy_(_product_in_fp32(weights, v))  # in 16 bits, cuBLAS may round the parts of so long a sum
        del scores, weights


def _product_in_fp32(a: Tensor, b: Tensor) -> Tensor:
    return torch.mm(a, b, out_dtype=torch.float32) if a.is_cuda else a.float() @ b.float()


wide_attention = Operation("wide_attention", reference, refusal, native)
