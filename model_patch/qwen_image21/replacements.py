"""Block replacements in our loop over Qwen-Image 2.1, such as its Fun ControlNet's."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...kernels.backend import Refusal
from ..host import hooks
from ..host.modules import source_of
from ..host.types import Options
from ..report.counters import BLOCK
from ..runtime.context import RunContext
from .buffers import Forward
from .layers import SingleBlock

Arguments = dict[str, Any]
OTHER_ARGUMENTS = Refusal(
    "a block replacement changes the block's rows, positions or hooks", "Remove the node that adds it."
)


class ReplacedBlocks:
    """A replacement sees the whole sequence and may keep it, so between blocks that lives outside our buffers."""

    def __init__(self, context: RunContext, forward: Forward, options: Options) -> None:
        assert forward.whole is not None
        self._context, self._forward, self._options = context, forward, options
        self._x, table, segments = forward.whole
        self._replacements, self._hooks = hooks.block_replacements(options), _hooks(context, options)
        self._length = self._x.shape[1] - forward.target.rows.x.shape[1]
        self._shared: Arguments = {
            "vec": forward.temb,
            "pe": table,
            "mod": forward.stock_modulation(),
            "attn_fn": source_of(context.network).block_causal_attention(segments, options),
            "prefix_len": self._length,
            "transformer_options": options,
        }
        self._kind = (self._x.shape, self._x.dtype, self._x.device)

    @property
    def target(self) -> Tensor:
        return self._x[:, self._length :]

    def advance(self, block: SingleBlock, last: bool) -> None:
        original, arguments = partial(self._original, block, last), self._shared | {"img": self._x}
        replacement = self._replacements.get(("single_block", block.number))
        self._x = (replacement(arguments, {"original_block": original}) if replacement else original(arguments))["img"]

    def _original(self, block: SingleBlock, last: bool, arguments: Arguments) -> dict[str, Tensor]:
        """Like ComfyUI's, it reads only the rows, positions and options from `arguments`, and works in place."""
        x, table, options = arguments["img"], arguments["pe"], arguments["transformer_options"]
        same = (
            table is self._shared["pe"] and options is self._options and _hooks(self._context, options) == self._hooks
        )
        if not same or (x.shape, x.dtype, x.device) != self._kind:
            self._context.report.count(BLOCK, OTHER_ARGUMENTS)
            return {
                "img": call_block(block.module, self._shared | {"img": x, "pe": table, "transformer_options": options})
            }
        prefix, target, length = self._forward.prefix, self._forward.target, self._length
        assert prefix is not None
        prefix.rows.x.copy_(x[:, :length])
        target.load(x[:, length:], self._forward.modulation[:-1])
        target.advance(block, prefix.advance(block, last=False), last)
        x[:, :length], x[:, length:] = prefix.rows.x, target.rows.x
        return {"img": x.clone() if x.dtype == torch.float16 else x}  # there ComfyUI returns a clamped copy


def call_block(module: torch.nn.Module, arguments: Arguments) -> Tensor:
    """Calls one of ComfyUI's blocks with what a replacement is given."""
    names = ("img", "mod", "pe", "attn_fn", "prefix_len", "transformer_options")
    out: Tensor = module(*(arguments[name] for name in names))
    return out


def _hooks(context: RunContext, options: Options) -> tuple[object, ...]:
    return hooks.ATTENTION_OVERRIDE in options, *hooks.hook_names(options), context.state.option_kinds.of(options)
