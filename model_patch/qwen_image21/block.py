"""Qwen-Image 2.1's block: one stream, modulation that all blocks share, and SwiGLU."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...kernels.formats import Format
from ...kernels.norm_modulate import norm_modulate
from ...kernels.qk_norm_rope import Prefix, Rope, qk_norm_rope
from ...kernels.residual_gate import Gated, residual_gate
from ...kernels.swiglu import swiglu
from ..linear.matmul import Linear
from ..runtime.context import Plan, Stage

FP16_LARGEST = 65504


class Layers(NamedTuple):
    qkv: tuple[Linear, ...]
    out: Linear
    mlp_in: tuple[Linear, ...]  # `gate_up`, or `gate_layer` and `proj`
    mlp_out: Linear

    def for_prefix(self) -> "Layers":
        """Prefix keys suffer most from fp8 inputs, and are computed once, so their inputs stay in 16 bits."""

        def widened(layer: Linear) -> Linear:
            return layer._replace(format=None if layer.format is Format.FP8 else layer.format, shortfall=None)

        qkv, mlp_in = (tuple(map(widened, layers)) for layers in (self.qkv, self.mlp_in))
        return Layers(qkv, widened(self.out), mlp_in, widened(self.mlp_out))


class Block(NamedTuple):
    number: int
    attn: Any
    layers: Layers
    eps: tuple[float, float]  # of the LayerNorms before attention and before the MLP
    before: Stage  # attention
    after: Stage
    own_layers: list[nn.Module]
    kind: int
    coarse: bool


class Rows(NamedTuple):
    """The prefix's rows or the target's, and their buffers. All are [B, S, D]."""

    x: Tensor
    update: Tensor
    qkv: tuple[Tensor, ...]
    attended: Tensor
    modulation: tuple[Tensor, ...]  # scale and gate for attention, then for the MLP, each [B or 1, 1, D]
    rope: Rope


def project(plan: Plan, block: Block, layers: Layers, rows: Rows) -> None:
    normed = plan.products.input_for(layers.qkv, rows.x, "normed")
    plan.ops.run(norm_modulate, rows.x, rows.modulation[0], None, block.eps[0], normed)
    for layer, out in zip(layers.qkv, rows.qkv, strict=True):
        plan.products.apply(layer, normed, out)


def rotate(plan: Plan, block: Block, rows: Rows, prefix: Prefix | None = None) -> None:
    """Stays outside the graphs, so that none of them holds the address of a prefix."""
    (q, k, _), modules = rows.qkv, block.attn._modules
    with plan.products.head_norms(modules["norm_q"], modules["norm_k"], q) as norms:
        plan.ops.run(qk_norm_rope, q, k, norms, rows.rope, prefix)


def feed_forward(plan: Plan, block: Block, layers: Layers, rows: Rows) -> None:
    x, update, (_, attention_gate, scale, mlp_gate) = rows.x, rows.update, rows.modulation
    plan.products.apply(layers.out, rows.attended, update)
    normed = plan.products.input_for(layers.mlp_in, x, "normed")
    plan.ops.run(norm_modulate, x, scale, None, block.eps[1], normed, Gated(update, attention_gate))

    shape = (len(layers.mlp_in), *x.shape[:2], layers.mlp_in[0].module.out_features)
    hidden = plan.arena.take("hidden", shape, x.dtype)
    for layer, out in zip(layers.mlp_in, hidden, strict=True):
        plan.products.apply(layer, normed, out)
    gate, up = hidden if len(hidden) == 2 else hidden[0].chunk(2, dim=-1)
    activated = plan.products.input_for([layers.mlp_out], up, "activated")
    plan.ops.run(swiglu, gate, up, activated)
    plan.products.apply(layers.mlp_out, activated, update)

    plan.ops.run(residual_gate, x, Gated(update, mlp_gate), x)
    if x.dtype == torch.float16:
        x.clamp_(-FP16_LARGEST, FP16_LARGEST)
