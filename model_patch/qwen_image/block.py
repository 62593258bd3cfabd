"""The 20B model's block. Text and image have their own weights, and meet in one attention."""

from collections.abc import Callable
from contextlib import nullcontext

from torch import Tensor

from ...kernels.formats import Quantized
from ...kernels.norm_modulate import norm_modulate
from ...kernels.operation import ceil_div
from ...kernels.qk_norm_rope import qk_norm_rope
from ...kernels.residual_gate import Gated, residual_gate
from ..host.modules import layer_at
from ..linear.apply import why_own_forward
from ..runtime.blocks import on_card, run_block
from ..runtime.context import RunContext
from .buffers import Buffers, Stream
from .layers import DualBlock, StreamLayers

MAX_MLP_ROWS = 12288  # taken whole: enough for an edit with two references
PIECE_ROWS = 8192
Step = Callable[[RunContext, int, StreamLayers, Stream], None]


def forward(context: RunContext, block: DualBlock, buffers: Buffers) -> None:
    """Updates both streams in place."""
    last = block.number == buffers.last_block
    with on_card(context, block):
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
    for given, out in _in_pieces(context, layers, normed, update):
        hidden = context.arena.take("hidden", (*out.shape[:2], layers.mlp_in.layer.out_features), x.dtype)
        linears.apply(layers.mlp_in, given, hidden, gelu=True)
        linears.apply(layers.mlp_out, hidden, out)
    for rows, (*_, gate) in parts:
        ops.run(residual_gate, x[:, rows], Gated(update[:, rows], gate, split), x[:, rows])


def _in_pieces(
    context: RunContext, layers: StreamLayers, x: Tensor | Quantized, out: Tensor
) -> list[tuple[Tensor | Quantized, Tensor]]:
    """The MLP is four times as wide as the stream, so a large job goes through it in pieces. Stock's takes it whole."""
    batch, rows, _ = out.shape
    as_stock = context.policy.stock_arithmetic or context.is_checking
    if batch * rows <= MAX_MLP_ROWS or as_stock or why_own_forward(layers.after_attention):
        return [(x, out)]
    step = ceil_div(rows, ceil_div(rows, PIECE_ROWS))
    spans = [(slice(item, item + 1), slice(top, top + step)) for item in range(batch) for top in range(0, rows, step)]
    if isinstance(x, Quantized):
        return [(Quantized(x.data[span], x.scale[span], x.format), out[span]) for span in spans]
    return [(x[span], out[span]) for span in spans]


def _rows(x: Tensor | Quantized, span: slice) -> Tensor | Quantized:
    return x.rows(span) if isinstance(x, Quantized) else x[:, span]
