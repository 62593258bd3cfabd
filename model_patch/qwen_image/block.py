"""The 20B model's block. Text and image have their own weights, and meet in one attention."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...kernels.formats import Quantized
from ...kernels.norm_modulate import norm_modulate
from ...kernels.qk_norm_rope import qk_norm_rope
from ...kernels.residual_gate import Gated, residual_gate
from ..linear.matmul import Linear
from ..runtime.context import Plan, Stage
from .buffers import Frame, Stream


class StreamLayers(NamedTuple):
    qkv: tuple[Linear, Linear, Linear]
    out: Linear
    mlp_in: Linear
    mlp_out: Linear
    norm_q: Any
    norm_k: Any
    attention_eps: float
    mlp_eps: float

    @property
    def all_short(self) -> bool:
        return all(layer.short for layer in (*self.qkv, self.out, self.mlp_in, self.mlp_out))


class Block(NamedTuple):
    number: int
    module: Any
    text: StreamLayers
    image: StreamLayers
    before: Stage  # attention
    after: Stage
    own_layers: list[nn.Module]  # the host's, even where we run a copy
    kind: int  # stands for the layers' formats
    coarse: bool
    pads_text: bool


def forward(plan: Plan, block: Block, frame: Frame) -> None:
    """Updates both of the frame's streams in place.

    Attention stays between the two graphs. It allocates, which is unsafe to capture under dynamic VRAM; it is
    where users plug in code of their own; and only it needs the prompt's true length.
    """
    key = (block.number, block.kind, frame.key)
    before = plan.replay((key, "before"), block.before, lambda: _on_both(_project, plan, block, frame))
    frame.attention(block.module._modules["attn"], block.number == frame.last_block, frame.mask)
    after = plan.replay((key, "after"), block.after, lambda: _on_both(_feed_forward, plan, block, frame))
    plan.count_block(before, after)


def _on_both(step: Callable[[Plan, int, StreamLayers, Stream], None], plan: Plan, block: Block, frame: Frame) -> None:
    """Our text kernel fills only part of the card, so in a graph the text runs beside the image."""
    with plan.arena.lane("text"), plan.engine.graphs.branch() if block.text.all_short else nullcontext():
        step(plan, block.number, block.text, frame.text)
    step(plan, block.number, block.image, frame.image)


def _project(plan: Plan, number: int, layers: StreamLayers, stream: Stream) -> None:
    normed = plan.products.input_for(layers.qkv, stream.x, "normed")
    for rows, (shift, scale, *_) in stream.modulation(number):
        plan.ops.run(norm_modulate, stream.x[:, rows], scale, shift, layers.attention_eps, _rows(normed, rows))
    if stream.is_text:
        plan.products.apply_text_qkv(layers.qkv, normed, stream.qkv)
    else:
        for layer, out in zip(layers.qkv, stream.qkv, strict=True):
            plan.products.apply(layer, normed, out)
    q, k, _ = stream.qkv
    with plan.products.head_norms(layers.norm_q, layers.norm_k, q) as norms:
        plan.ops.run(qk_norm_rope, q, k, norms, stream.rope)


def _feed_forward(plan: Plan, number: int, layers: StreamLayers, stream: Stream) -> None:
    x, update, parts = stream.x, stream.update, stream.modulation(number)
    # Stock rounds the product on its own for a stream in two parts, and for the text's attention gate.
    split = len(parts) > 1
    plan.products.apply(layers.out, stream.attended, update)
    normed = plan.products.input_for([layers.mlp_in], x, "normed")
    for rows, (_, _, gate, shift, scale, _) in parts:
        attention = Gated(update[:, rows], gate, split or stream.is_text)
        plan.ops.run(norm_modulate, x[:, rows], scale, shift, layers.mlp_eps, _rows(normed, rows), attention)
    hidden = plan.arena.take("hidden", (*x.shape[:2], layers.mlp_in.module.out_features), x.dtype)
    plan.products.apply(layers.mlp_in, normed, hidden, gelu=True)
    plan.products.apply(layers.mlp_out, hidden, update)
    for rows, (*_, gate) in parts:
        plan.ops.run(residual_gate, x[:, rows], Gated(update[:, rows], gate, split), x[:, rows])


def _rows(x: Tensor | Quantized, span: slice) -> Tensor | Quantized:
    return x.rows(span) if isinstance(x, Quantized) else x[:, span]
