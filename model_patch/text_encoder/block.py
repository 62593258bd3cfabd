"""One block of either tower. Matrix products run in 16 bits, and the stream, the norms and attention in fp32."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.bias_rope import bias_rope
from ...kernels.flat_swiglu import flat_swiglu
from ...kernels.operation import ceil_div, eager
from ...kernels.rms_norm import rms_norm
from ..host.encoder_blocks import Heads, copy_norm_weight
from ..host.types import Layer
from ..linear.decision import Decision
from ..report.counters import BLOCK
from ..runtime.blocks import Block, run_block
from ..runtime.context import RunContext
from .attention import Attention
from .linear_layers import LinearLayers

ROW_STEP = 64  # rows are padded to this, which attention never sees, so that most prompts reuse another's graphs
MOST_GRAPHED_ROWS = 2048  # with more, the card is busy for longer than the launches take


class Layers(NamedTuple):
    qkv: Sequence[Decision]  # one layer or three
    out: Decision
    gate: Decision
    up: Decision
    down: Decision
    norms: Sequence[Layer]
    heads: Heads


class Buffers:
    """Views of the arena, which both towers share."""

    def __init__(self, context: RunContext, layers: Layers, length: int) -> None:
        take, half, heads = context.arena.take, context.policy.dtype, layers.heads
        width, hidden = layers.gate.layer.in_features, layers.gate.layer.out_features
        self.length, self.rows = length, ceil_div(length, ROW_STEP) * ROW_STEP
        self.shapes = (self.rows, width, hidden, heads)
        self.stream = take("stream", (1, self.rows, width), torch.float32)
        self.branch = take("branch", (1, self.rows, width), half)  # a norm's result, or what is added to the stream
        self.projected = take("projected", (1, self.rows, heads.total * heads.width), half)
        self.qkv = take("qkv", (self.rows, heads.total, heads.width), torch.float32)
        self.attended = take("attended", (self.rows, heads.queries, heads.width), half)
        self.gate, self.up = take("mlp", (2, 1, self.rows, hidden), half)
        self.rope = take("rope", (self.rows, heads.width), torch.float32)
        self.bias = take("qkv bias", (heads.total, heads.width), torch.float32)
        self.norms = take("norms", (2, width), torch.float32).unbind()
        for padded in (self.stream[0], self.attended, self.rope):
            padded[length:] = 0


def forward(
    context: RunContext, linears: LinearLayers, block: Block[Layers], buffers: Buffers, attention: Attention
) -> None:
    """Updates `buffers.stream`."""
    layers, ops, b = block.layers, context.ops, buffers
    heads, (first_norm, second_norm) = layers.heads, layers.norms

    def project() -> None:
        ops.run(rms_norm, b.stream, None, b.norms[0], first_norm.eps, b.branch)
        widths = [linear.layer.out_features for linear in layers.qkv]
        for linear, out, bias in zip(
            layers.qkv, b.projected.split(widths, -1), b.bias.view(-1).split(widths), strict=True
        ):
            linears.apply(linear, b.branch, out, bias)
        ops.run(bias_rope, b.projected.view_as(b.qkv), b.bias, b.rope, heads.queries + heads.keys, b.qkv)

    def attend() -> None:
        attention(b.qkv[: b.length], heads, b.attended[: b.length])

    def feed_forward() -> None:
        linears.apply(layers.out, b.attended.view(1, b.rows, -1), b.branch)
        ops.run(rms_norm, b.stream, b.branch, b.norms[1], second_norm.eps, b.branch)
        linears.apply(layers.gate, b.branch, b.gate)
        linears.apply(layers.up, b.branch, b.up)
        ops.run(flat_swiglu, b.gate, b.up, b.gate)
        linears.apply(layers.down, b.gate, b.branch)
        ops.call(_add, b.stream, b.branch)

    # ComfyUI uploads the norms' weights anew at each load, so a graph reads copies.
    for norm, weight in zip(layers.norms, b.norms, strict=True):
        copy_norm_weight(norm, weight)
    if b.rows <= MOST_GRAPHED_ROWS:
        run_block(context, block, b.shapes, project, attend, feed_forward)
        return
    for stage in (project, attend, feed_forward):
        stage()
    context.report.count(BLOCK)


@eager(allocates=False)
def _add(stream: Tensor, update: Tensor) -> None:
    stream.add_(update)
