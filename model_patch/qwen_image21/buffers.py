"""Lays out one forward of Qwen-Image 2.1 in the arena, and runs its blocks there."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from ...kernels.qk_norm_rope import Prefix, Rope
from ..runtime.attention import Attention
from ..runtime.blocks import run_block
from ..runtime.context import RunContext
from .block import Rows, feed_forward, project, rotate
from .layers import SingleBlock

PREFIX_STEP = 256  # rows; the target starts at a multiple of this, so that one set of graphs serves many prompts

Segment = tuple[int, int, Tensor | None]  # start, end, and the causal mask if it is text
Attend = Callable[[tuple[Tensor, ...]], Attention]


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
        attend: Attend,
    ) -> None:
        self._context = context
        self._joint = joint = x.new_empty(4, *x.shape)  # not in the arena, which would keep it after the first step
        self._rows = _rows(x.new_empty(x.shape).copy_(x), x.new_empty(x.shape), joint, modulation, table)
        q, k, v, out = joint
        self._segments = [
            (attend((q[:, start:end], k[:, :end], v[:, :end], out[:, start:end])), mask)
            for start, end, mask in segments
        ]

    def advance(self, block: SingleBlock, last: bool) -> Tensor:
        """The block's keys and values, as [2, B, P, D]. The next block overwrites them."""
        context, layers = self._context, block.layers.for_prefix()
        project(context, layers, self._rows)
        rotate(context, layers, self._rows)
        if not last:  # nothing reads the last block's output
            for attention, mask in self._segments:
                attention.as_stock(layers.attn, mask)
            feed_forward(context, layers, self._rows)
        return self._joint[1:3]


class TargetPass:
    """The joint sequence is [padding, prefix, target]. The target's K and V are written where attention reads them."""

    def __init__(
        self, context: RunContext, x: Tensor, modulation: Tensor, table: Tensor, prefix_rows: int, attend: Attend
    ) -> None:
        batch, rows, width = x.shape
        padding = -prefix_rows % PREFIX_STEP
        start = padding + prefix_rows
        joint = context.arena.take("joint", (4, batch, start + rows, width), x.dtype)
        self._context, self._shapes = context, (batch, start, rows, len(modulation))
        self.x = context.arena.take("image", x.shape, x.dtype).copy_(x)
        update = context.arena.take("image update", x.shape, x.dtype)
        modulation = context.arena.take("modulation", modulation.shape, x.dtype).copy_(modulation)
        self._rows = _rows(self.x, update, joint[:, :, start:], modulation, table)
        self._front = joint[1:3, :, padding:start].unbind()
        self._attention = attend((self._rows.qkv[0], *joint[1:3, :, padding:], self._rows.attended))

    def advance(self, block: SingleBlock, keys_values: Tensor, last: bool) -> None:
        arguments = (self._context, block.layers, self._rows)

        def attend() -> None:
            rotate(*arguments, Prefix(*keys_values.unbind(), *self._front))
            self._attention(block.layers.attn, last)

        run_block(
            self._context, block, self._shapes, partial(project, *arguments), attend, partial(feed_forward, *arguments)
        )
