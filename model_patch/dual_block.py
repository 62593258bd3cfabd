"""The 20B model's block. Text and image have their own weights, and meet in one attention."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ..kernels.formats import Quantized
from ..kernels.norm_modulate import norm_modulate
from ..kernels.qk_norm_rope import HeadNorms, Rope, qk_norm_rope
from ..kernels.residual_gate import Gated, residual_gate
from .linear import Linear
from .plan import Plan
from .weights import leased


class StreamLayers(NamedTuple):
    qkv: tuple[Linear, ...]
    out: Linear
    mlp: tuple[Linear, ...]
    norm_q: Any
    norm_k: Any
    eps: tuple[float, float]  # of the LayerNorms before attention and before the MLP
    hidden_width: int


class Modulated(NamedTuple):
    """A run of rows and what modulates them, each [B, 1, D]."""

    rows: slice
    attention_shift: Tensor
    attention_scale: Tensor
    attention_gate: Tensor
    mlp_shift: Tensor
    mlp_scale: Tensor
    mlp_gate: Tensor


class Stream(NamedTuple):
    name: str  # "text" or "image"
    layers: StreamLayers
    x: Tensor  # the residual stream, in the arena
    update: Tensor  # takes the attention's output, then the MLP's
    span: slice  # its rows in the joint sequence
    parts: Callable[[], list[Modulated]]  # two when references sit at timestep zero


def forward(
    plan: Plan, key: object, text: Stream, image: Stream, rope: Rope, attend: Callable[[Tensor, Tensor, Tensor], Tensor]
) -> None:
    """Updates both streams in place.

    Attention stays outside the two graphs. It allocates, which is unsafe to capture under dynamic VRAM, and it is
    where users plug in code of their own.
    """
    streams = (text, image)
    batch, _, width = image.x.shape
    joint = plan.arena.take("qkv", (3, batch, image.span.stop, width), plan.dtype)

    before = plan.stage((key, "qkv"), (*text.layers.qkv, *image.layers.qkv), partial(_project, plan, streams, joint))
    q, k, v = joint
    for stream in streams:
        _rotate(plan, stream, q, k, rope)
    attended = attend(q, k, v)
    for stream in streams:
        plan.products.apply(stream.layers.out, attended[:, stream.span], stream.update)
    after = plan.stage((key, "mlp"), (*text.layers.mlp, *image.layers.mlp), partial(_feed_forward, plan, streams))
    plan.count_block(before, after)


def _project(plan: Plan, streams: tuple[Stream, Stream], joint: Tensor) -> None:
    for stream in streams:
        x, layers = stream.x, stream.layers
        normed = plan.products.input_for(layers.qkv, x, "normed")
        for part in stream.parts():
            out = _rows(normed, part.rows)
            plan.ops.run(norm_modulate, x[:, part.rows], part.attention_scale, part.attention_shift, layers.eps[0], out)
        outs = joint[:, :, stream.span].unbind()
        if stream.name == "text":
            plan.products.apply_text_qkv(layers.qkv, normed, outs)
        else:
            for layer, projected in zip(layers.qkv, outs, strict=True):
                plan.products.apply(layer, normed, projected)


def _rotate(plan: Plan, stream: Stream, q: Tensor, k: Tensor, rope: Rope) -> None:
    layers, span = stream.layers, stream.span
    with leased(layers.norm_q, q) as q_norm, leased(layers.norm_k, k) as k_norm:
        norms = HeadNorms(q_norm.data.to(q.dtype), k_norm.data.to(k.dtype), layers.norm_q.eps)
        plan.ops.run(qk_norm_rope, q[:, span], k[:, span], norms, rope._replace(table=rope.table[:, span]))


def _feed_forward(plan: Plan, streams: tuple[Stream, Stream]) -> None:
    for stream in streams:
        x, update, layers, parts = stream.x, stream.update, stream.layers, stream.parts()
        # Stock rounds the product on its own for the text attention gate, and for a stream in two parts.
        split = len(parts) > 1
        normed = plan.products.input_for(layers.mlp[:1], x, "normed")
        for part in parts:
            attention = Gated(update[:, part.rows], part.attention_gate, split or stream.name == "text")
            out = _rows(normed, part.rows)
            plan.ops.run(norm_modulate, x[:, part.rows], part.mlp_scale, part.mlp_shift, layers.eps[1], out, attention)
        hidden = plan.arena.take("hidden", (*x.shape[:2], layers.hidden_width), x.dtype)
        plan.products.apply(layers.mlp[0], normed, hidden, gelu=True)
        plan.products.apply(layers.mlp[1], hidden, update)
        for part in parts:
            rows = x[:, part.rows]
            plan.ops.run(residual_gate, rows, Gated(update[:, part.rows], part.mlp_gate, split), rows)


def _rows(x: Tensor | Quantized, span: slice) -> Tensor | Quantized:
    return x.rows(span) if isinstance(x, Quantized) else x[:, span]
