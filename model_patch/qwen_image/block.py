"""The 20B model's block. Text and image have their own weights, and meet in one attention."""

from collections.abc import Callable
from contextlib import nullcontext

from torch import Tensor

from ...kernels.formats import Quantized
from ...kernels.norm_modulate import norm_modulate
from ...kernels.qk_norm_rope import qk_norm_rope
from ...kernels.residual_gate import Gated, residual_gate
from ..host.modules import layer_at
from ..runtime.blocks import run_block
from ..runtime.context import RunContext
from .buffers import Buffers, Stream
from .layers import DualBlock, StreamLayers

Step = Callable[[RunContext, int, StreamLayers, Stream], None]


def forward(context: RunContext, block: DualBlock, buffers: Buffers) -> None:
    """Updates both streams in place."""
    last = block.number == buffers.last_block
    run_block(
        context,
        block,
        buffers.shapes,
        lambda: _on_both(_project, context, block, buffers),
        lambda: buffers.attention(layer_at(block.module, "attn"), last, buffers.mask),
        lambda: _on_both(_feed_forward, context, block, buffers),
    )


def _on_both(step: Step, context: RunContext, block: DualBlock, buffers: Buffers) -> None:
    """Our text kernel fills only part of the card, so in a graph the text runs beside the image."""
    text, image, _ = block.layers
    with context.arena.namespace("text"), context.state.graphs.branch() if text.all_few_rows else nullcontext():
        step(context, block.number, text, buffers.text)
    step(context, block.number, image, buffers.image)


def _project(context: RunContext, number: int, layers: StreamLayers, stream: Stream) -> None:
    ops, linears = context.ops, context.linears
    normed = linears.input_for(layers.qkv, stream.x, "normed")
    for rows, (shift, scale, *_) in stream.modulation(number):
        ops.run(norm_modulate, stream.x[:, rows], scale, shift, layers.attention_eps, _rows(normed, rows))
    if stream.is_text:
        linears.apply_text_qkv(layers.qkv, normed, stream.qkv)
    else:
        for layer, out in zip(layers.qkv, stream.qkv, strict=True):
            linears.apply(layer, normed, out)
    q, k, _ = stream.qkv
    with linears.head_norms(layers.norm_q, layers.norm_k, q) as norms:
        ops.run(qk_norm_rope, q, k, norms, stream.rope)


def _feed_forward(context: RunContext, number: int, layers: StreamLayers, stream: Stream) -> None:
    ops, linears = context.ops, context.linears
    x, update, parts = stream.x, stream.update, stream.modulation(number)
    # Stock rounds the product on its own for a stream in two parts, and for the text's attention gate.
    split = len(parts) > 1
    linears.apply(layers.out, stream.attended, update)
    normed = linears.input_for([layers.mlp_in], x, "normed")
    for rows, (_, _, gate, shift, scale, _) in parts:
        attention = Gated(update[:, rows], gate, split or stream.is_text)
        ops.run(norm_modulate, x[:, rows], scale, shift, layers.mlp_eps, _rows(normed, rows), attention)
    hidden = context.arena.take("hidden", (*x.shape[:2], layers.mlp_in.layer.out_features), x.dtype)
    linears.apply(layers.mlp_in, normed, hidden, gelu=True)
    linears.apply(layers.mlp_out, hidden, update)
    for rows, (*_, gate) in parts:
        ops.run(residual_gate, x[:, rows], Gated(update[:, rows], gate, split), x[:, rows])


def _rows(x: Tensor | Quantized, span: slice) -> Tensor | Quantized:
    return x.rows(span) if isinstance(x, Quantized) else x[:, span]
