"""Lays out one forward of Qwen-Image 2.1 in the arena, and runs its blocks there."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.qk_norm_rope import Prefix, Rope
from ..host.modules import source_of
from ..host.prefetch import prefetched
from ..host.types import Options
from ..runtime.attention import Attention, head_count
from ..runtime.blocks import on_card, run_block
from ..runtime.context import RunContext
from .block import Rows, feed_forward, project, rotate
from .layers import SingleBlock
from .prefix_cache import Entry

PREFIX_STEP = 256  # rows; the target starts at a multiple of this, so that one set of graphs serves many prompts

Segment = tuple[int, int, Tensor | None]  # start, end, and the causal mask if it is text


class Call(NamedTuple):
    """The arguments of ComfyUI's forward."""

    x: Tensor
    timesteps: Tensor
    context: Tensor
    ref_latents: Sequence[Tensor] | None
    image_slots: Sequence[int] | None
    options: Options


def working_memory(context: RunContext, x: Tensor, prefix_rows: int) -> int:
    """The bytes that a first forward takes at most, counted in rows of the model's width."""
    target_rows = x.shape[2] * x.shape[3]
    rows = 12 * prefix_rows + 8 * target_rows + 10 * max(prefix_rows, target_rows)  # the last is mostly the MLP's
    return rows * len(x) * context.network.inner_dim * x.itemsize


def _attention(context: RunContext, options: Options, *qkv_out: Tensor, planning_forward: int = 1) -> Attention:
    stock, heads = source_of(context.network).optimized_attention, head_count(context.network)
    return Attention(context, stock, heads, options, qkv_out, planning_forward)


@contextmanager
def _weights(context: RunContext, block: SingleBlock, options: Options) -> Iterator[None]:
    """For one pass, which fetches each layer once. A block that streams but cannot use a slot is prefetched."""
    with on_card(context, block) as streams, prefetched(block.sources if streams else (), context.device, options):
        yield


def _rows(x: Tensor, update: Tensor, joint: Tensor, modulation: Tensor, table: Tensor) -> Rows:
    *qkv, attended = joint
    return Rows(x, update, tuple(qkv), attended, modulation.split(1, dim=1), Rope(table[:, :, 0]))


class PrefixPass:
    """Takes text and references through the blocks. They never attend to the target, so they can go on their own."""

    def __init__(
        self,
        context: RunContext,
        x: Tensor,
        modulation: Tensor,
        table: Tensor,
        segments: Sequence[Segment],
        options: Options,
    ) -> None:
        self._context, self._options = context, options
        self._joint = joint = x.new_empty(4, *x.shape)  # not in the arena, which would keep it after the first step
        self.rows = _rows(x.new_empty(x.shape).copy_(x), x.new_empty(x.shape), joint, modulation, table)
        q, k, v, out = joint
        self._segments = [
            (_attention(context, options, q[:, start:end], k[:, :end], v[:, :end], out[:, start:end]), mask)
            for start, end, mask in segments
        ]

    def advance(self, block: SingleBlock, last: bool) -> Tensor:
        """The block's keys and values, as [2, B, P, D]. The next block overwrites them."""
        context, layers = self._context, block.layers.for_prefix()
        with _weights(context, block, self._options):
            project(context, layers, self.rows)
            rotate(context, layers, self.rows)
            if not last:  # nothing reads the last block's output
                for attention, mask in self._segments:
                    attention.without_cudnn(layers.attn, mask)
                feed_forward(context, layers, self.rows)
        return self._joint[1:3]


class TargetPass:
    """The joint sequence is [padding, prefix, target]. The target's K and V are written where attention reads them."""

    def __init__(
        self, context: RunContext, x: Tensor, modulation: Tensor, table: Tensor, prefix_rows: int, options: Options
    ) -> None:
        batch, rows, width = x.shape
        padding = -prefix_rows % PREFIX_STEP
        start = padding + prefix_rows
        joint = context.arena.take("joint", (4, batch, start + rows, width), x.dtype)
        self._context, self._options, self._shapes = context, options, (batch, start, rows, len(modulation))
        own, update = (context.arena.take(name, x.shape, x.dtype) for name in ("image", "image update"))
        self._modulation = context.arena.take("modulation", modulation.shape, x.dtype)
        self.rows = _rows(own, update, joint[:, :, start:], self._modulation, table)
        self._front = joint[1:3, :, padding:start].unbind()
        # With a short prefix, the first forward's launches barely keep up with the card, and would hide no planning.
        operands = (self.rows.qkv[0], *joint[1:3, :, padding:], self.rows.attended)
        self.attention = _attention(context, options, *operands, planning_forward=1 + (prefix_rows < rows // 2))
        self.load(x, modulation)

    def load(self, x: Tensor, modulation: Tensor) -> None:
        self.rows.x.copy_(x)
        self._modulation.copy_(modulation)

    def advance(self, block: SingleBlock, keys_values: Tensor, last: bool) -> None:
        context, arguments = self._context, (self._context, block.layers, self.rows)

        def attend() -> None:
            rotate(*arguments, Prefix(*keys_values.unbind(), *self._front))
            self.attention(block.layers.attn, last)

        before, after = partial(project, *arguments), partial(feed_forward, *arguments)
        with _weights(context, block, self._options):
            run_block(context, block, self._shapes, before, attend, after)


class FullSequence(NamedTuple):
    """The sequence as ComfyUI builds it."""

    x: Tensor
    table: Tensor
    segments: list[Segment]


class Forward(NamedTuple):
    """One forward, ready for its blocks. `whole` and `prefix` are None when the cache has the prefix."""

    temb: Tensor
    modulation: Tensor  # [B + 1, 4, D] scales and gates; the last row is timestep zero, for the prefix
    whole: FullSequence | None
    prefix: PrefixPass | None
    target: TargetPass
    entry: Entry | None

    def stock_modulation(self) -> tuple[object, ...]:
        """As ComfyUI's block takes it: each scale and gate for the prefix and the target, and then a shift of zero."""
        pairs = [(part[-1:], part[:-1]) for part in self.modulation.split(1, dim=1)]
        return *pairs, torch.zeros_like(pairs[0][0])
