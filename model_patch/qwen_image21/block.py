"""Qwen-Image 2.1's block: one stream, modulation that all blocks share, and SwiGLU."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.norm_modulate import norm_modulate
from ...kernels.qk_norm_rope import Prefix, Rope, qk_norm_rope
from ...kernels.residual_gate import Gated, residual_gate
from ...kernels.swiglu import swiglu
from ..runtime.context import RunContext
from .layers import Layers

FP16_LARGEST = 65504


class Rows(NamedTuple):
    """The prefix's rows or the target's, and their buffers. All are [B, S, D]."""

    x: Tensor
    update: Tensor
    qkv: tuple[Tensor, ...]
    attended: Tensor
    modulation: tuple[Tensor, ...]  # scale and gate for attention, then for the MLP, each [B or 1, 1, D]
    rope: Rope


def project(context: RunContext, layers: Layers, rows: Rows) -> None:
    normed = context.linears.input_for(layers.qkv, rows.x, "normed")
    context.ops.run(norm_modulate, rows.x, rows.modulation[0], None, layers.attention_eps, normed)
    for layer, out in zip(layers.qkv, rows.qkv, strict=True):
        context.linears.apply(layer, normed, out)


def rotate(context: RunContext, layers: Layers, rows: Rows, prefix: Prefix | None = None) -> None:
    """Stays outside the graphs, so that none of them holds the address of a prefix."""
    q, k, _ = rows.qkv
    with context.linears.head_norms(layers.norm_q, layers.norm_k, q) as norms:
        context.ops.run(qk_norm_rope, q, k, norms, rows.rope, prefix)


def feed_forward(context: RunContext, layers: Layers, rows: Rows) -> None:
    ops, linears = context.ops, context.linears
    x, update, (_, attention_gate, scale, mlp_gate) = rows.x, rows.update, rows.modulation
    linears.apply(layers.out, rows.attended, update)
    normed = linears.input_for(layers.mlp_in, x, "normed")
    ops.run(norm_modulate, x, scale, None, layers.mlp_eps, normed, Gated(update, attention_gate))

    shape = (len(layers.mlp_in), *x.shape[:2], layers.mlp_in[0].layer.out_features)
    hidden = context.arena.take("hidden", shape, x.dtype)
    for layer, out in zip(layers.mlp_in, hidden, strict=True):
        linears.apply(layer, normed, out)
    gate, up = hidden if len(hidden) == 2 else hidden[0].chunk(2, dim=-1)
    activated = linears.input_for([layers.mlp_out], up, "activated")
    ops.run(swiglu, gate, up, activated)
    linears.apply(layers.mlp_out, activated, update)

    ops.run(residual_gate, x, Gated(update, mlp_gate), x)
    if x.dtype == torch.float16:
        x.clamp_(-FP16_LARGEST, FP16_LARGEST)
