"""The 20B model's modulation in stock's arithmetic, for one step at a time."""

from collections.abc import Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

from ..linear.decision import Decision
from ..runtime.blocks import Stage, run_stage
from ..runtime.context import RunContext
from .layers import MODULATION


class StepModulation:
    """Each product has stock's shape, because cuBLAS may add up another differently.

    Launching them takes far longer than computing them, so those of all blocks are one graph.
    """

    def __init__(self, context: RunContext, linears: Sequence[Decision]) -> None:
        """`linears` are the image's and the text's, block by block."""
        self._context, self._stage = context, Stage.of(linears)
        self._layout = context.state.layout_id(tuple(linear.layout for linear in linears))
        self._step: Hashable = None
        self._results: list[Tensor] = []

    def fill(self, out: Tensor, temb: Tensor, batch: int, step: Hashable) -> None:
        """`out` is [blocks, rows, stream, 6, D]. Passes with an equal `step` share one result."""
        if step != self._step:
            # Copies, because an unload between two passes takes the arena's memory.
            self._step, self._results = step, [result.clone() for result in self._compute(temb, batch, len(out))]
        for stream, result in enumerate(self._results):
            out[:, : result.shape[1], stream] = result.unflatten(2, (6, -1))

    def _compute(self, temb: Tensor, batch: int, blocks: int) -> list[Tensor]:
        context, (rows, width) = self._context, temb.shape
        x = context.arena.take("embedding", temb.shape, temb.dtype).copy_(torch.nn.functional.silu(temb))
        results = [
            context.arena.take(name, (blocks, count, 6 * width), temb.dtype)
            for name, count in zip(MODULATION, (rows, batch), strict=True)
        ]
        context.state.graphs.drop_if_stale()  # a hook may have run since the forward began
        key = (context.policy, "modulation", self._layout, rows, batch)
        run_stage(context, key, self._stage, partial(self._multiply, x, results))
        return results

    def _multiply(self, x: Tensor, results: Sequence[Tensor]) -> None:
        outs = (out for block in zip(*results, strict=True) for out in block)
        for linear, out in zip(self._stage.linears, outs, strict=True):
            self._context.linears.apply(linear, x[None, : len(out)], out[None])
