"""Puts mode exact's block into ComfyUI's own loop over Qwen-Image 2.1, for the length of one forward."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ...kernels.backend import Refusal
from ..host import modules, overrides
from ..host.residency import left_unloaded
from ..host.types import Executor, Transformer
from ..host.version import missing_from
from ..report.counters import BLOCK
from ..runtime import check
from ..runtime.context import RunContext
from .base_runner import CHECKED_BLOCKS, BaseRunner
from .buffers import Call
from .crop import cropped
from .exact import MODULATED_NORM, ExactBlock
from .layers import SingleBlock

OWN_ROUNDING = "ComfyUI's fused kernel for it rounds in its own way, and mode exact keeps stock's bits"


class ExactRunner(BaseRunner):
    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        if context.state.prefix_cache is not None:
            context.state.prefix_cache.clear()
        self._report.leave_out(["norm_modulate", "qk_norm_rope"], OWN_ROUNDING)
        self._report.leave_out(["cuda_graph", "prefix_cache"], "mode exact keeps ComfyUI's own loop and prefix cache")

    def close(self) -> None:
        """Nothing outlasts a forward."""

    def forward(self, executor: Executor[Transformer], *args: Any, **kwargs: Any) -> Tensor:
        if refusal := self._refusal(args, kwargs) or self._check(Call(*args), partial(executor, **kwargs)):
            self._report.count(BLOCK, refusal, len(self._network.transformer_blocks))
            return executor(*args, **kwargs)
        with self._replaced(self._blocks, Call(*args)):
            return executor(*args, **kwargs)

    def _own_refusal(self, call: Call) -> Refusal | None:
        return missing_from(self._source, MODULATED_NORM) or modules.replaced_in(self._source, "_gated_residual")

    def _replaced(self, blocks: Sequence[SingleBlock], call: Call) -> overrides.Override:
        kind = self._option_kind(call)
        return overrides.forwards_replaced(
            [pair for block in blocks for pair in ExactBlock(self._context, block, kind).forwards]
        )

    def _check(self, call: Call, stock: partial[Tensor]) -> Refusal | None:
        """Compares whole forwards through the first blocks. Hooks run in ComfyUI's code either way, so none is run."""
        context, blocks = self._context, self._blocks[:CHECKED_BLOCKS]
        key = (context.policy, *(block.layout for block in blocks), self._option_kind(call))
        if key in context.state.verdicts:
            return context.state.verdicts[key]
        crop = cropped(call._replace(options=call.options | {"patches": {}, "patches_replace": {}}), blocks[0])

        def theirs() -> check.Outputs:
            return check.Outputs([self._uncached(stock, crop)], [])

        def ours() -> check.Outputs:
            with self._replaced(blocks, crop):
                return theirs()

        linears = [linear for block in blocks for linear in block.linears]
        with overrides.first_blocks_only(self._network, len(blocks)):
            layers: list[Any] = list(self._network.modules())
            with left_unloaded(layers, context.device):  # as stock's first step finds them
                return check.first_use(context, key, linears, lambda: check.Trial(list, ours, theirs))
