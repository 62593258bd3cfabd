"""One block of either tower. Matrix products run in 16 bits, and the stream and the norms in fp32."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...kernels.bias_rope import bias_rope
from ...kernels.flat_swiglu import flat_swiglu
from ...kernels.operation import eager, round_up
from ...kernels.residual_norm import Norm, residual_norm
from ..host.encoder_blocks import Heads, copy_norm
from ..host.types import Layer
from ..linear.decision import Decision
from ..report.counters import BLOCK
from ..runtime.blocks import Block, run_block
from ..runtime.context import RunContext
from .attention import Attention
from .linear_layers import LinearLayers

ROW_STEP = 64  # rows are padded to this, which attention never sees, so that most prompts reuse another's graphs
MAX_GRAPHED_ROWS = 2048  # with more, the card is busy for longer than the launches take


class Layers(NamedTuple):
    qkv: Sequence[Decision]  # one layer or three
    out: Decision
    mlp_in: Sequence[Decision]  # SwiGLU's gate and up, or the one layer that GELU follows
    mlp_out: Decision
    norms: Sequence[Layer]
    head_norms: Sequence[Layer]
    heads: Heads
    attends_in_fp32: bool


class Buffers:
    """Views of the arena, which both towers share.

    The first `prefix_rows` are multiplied apart from the rest, which so get the same bits with and without them.
    """

    def __init__(self, context: RunContext, layers: Layers, length: int, prefix_rows: int = 0) -> None:
        take, half, heads = context.arena.take, context.policy.dtype, layers.heads
        width, hidden = layers.mlp_out.layer.out_features, layers.mlp_out.layer.in_features
        self.length, self.rows = length, prefix_rows + round_up(length - prefix_rows, ROW_STEP)
        self.spans = [slice(0, prefix_rows), slice(prefix_rows, self.rows)][not prefix_rows :]
        self.shapes = (self.rows, prefix_rows, width, hidden, heads)
        self.stream = take("stream", (1, self.rows, width), torch.float32)
        self.branch = take("branch", (1, self.rows, width), half)  # a norm's result, or what is added to the stream
        self.projected = take("projected", (1, self.rows, heads.total * heads.width), half)
        self.qkv = take("qkv", (self.rows, heads.total, heads.width), torch.float32 if layers.attends_in_fp32 else half)
        self.attended = take("attended", (self.rows, heads.queries, heads.width), half)
        self.hidden = take("mlp", (len(layers.mlp_in), 1, self.rows, hidden), half).unbind()
        self.rope = take("rope", (self.rows, heads.width), torch.float32)
        self.bias = take("qkv bias", (heads.total, heads.width), torch.float32)
        self.norms = [both.unbind() for both in take("norms", (2, 2, width), torch.float32)]  # weight and bias
        self.head_norms = take("head norms", (heads.queries + heads.keys, heads.width), torch.float32)
        for padded in (self.stream[0], self.attended, self.rope):
            padded[length:] = 0


def forward(
    context: RunContext, linears: LinearLayers, block: Block[Layers], buffers: Buffers, attention: Attention
) -> None:
    """Updates `buffers.stream`."""
    layers, ops, b = block.layers, context.ops, buffers
    heads, (first_norm, second_norm, head_norm) = layers.heads, _norms(layers, b)

    def project() -> None:
        ops.run(residual_norm, b.stream, None, first_norm, b.branch)
        widths = [linear.layer.out_features for linear in layers.qkv]
        for linear, out, bias in zip(
            layers.qkv, b.projected.split(widths, -1), b.bias.view(-1).split(widths), strict=True
        ):
            linears.apply(linear, b.branch, out, b.spans, bias_out=bias)
        ops.run(bias_rope, b.projected.view_as(b.qkv), b.bias, head_norm, b.rope, heads.queries + heads.keys, b.qkv)

    def attend() -> None:
        attention(b.qkv[: b.length], heads, b.attended[: b.length])

    def feed_forward() -> None:
        linears.apply(layers.out, b.attended.view(1, b.rows, -1), b.branch, b.spans)
        ops.run(residual_norm, b.stream, b.branch, second_norm, b.branch)
        for linear, out in zip(layers.mlp_in, b.hidden, strict=True):
            linears.apply(linear, b.branch, out, b.spans, gelu=len(b.hidden) == 1)
        if len(b.hidden) == 2:
            ops.run(flat_swiglu, b.hidden[0], b.hidden[1], b.hidden[0])
        linears.apply(layers.mlp_out, b.hidden[0], b.branch, b.spans)
        ops.call(_add, b.stream, b.branch)

    if b.rows <= MAX_GRAPHED_ROWS:
        run_block(context, block, b.shapes, project, attend, feed_forward)
        return
    for stage in (project, attend, feed_forward):
        stage()
    context.report.count(BLOCK)


def _norms(layers: Layers, buffers: Buffers) -> tuple[Norm, Norm, Norm | None]:
    """ComfyUI uploads the norms' weights anew at each load, so a graph reads copies."""
    norms = []
    for layer, (weight, bias) in zip(layers.norms, buffers.norms, strict=True):
        copy_norm(layer, weight, bias)
        norms.append(Norm(weight, bias if isinstance(layer, nn.LayerNorm) else None, layer.eps))
    if not layers.head_norms:
        return norms[0], norms[1], None
    for layer, weights in zip(layers.head_norms, buffers.head_norms.tensor_split([layers.heads.queries]), strict=True):
        copy_norm(layer, weights)
    return norms[0], norms[1], Norm(buffers.head_norms, None, layers.head_norms[0].eps)


@eager(allocates=False)
def _add(stream: Tensor, update: Tensor) -> None:
    stream.add_(update)
