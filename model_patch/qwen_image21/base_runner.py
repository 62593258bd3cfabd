"""What both runners of Qwen-Image 2.1 do before a forward: they bind its blocks, or say why stock has to run."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from ...kernels.advice import UPDATE
from ...kernels.backend import Refusal
from ..host import modules, prefetch, prefix
from ..host.change_detector import ChangeDetector
from ..host.types import Transformer
from ..host.version import argument_refusal
from ..runtime import check
from ..runtime.blocks import GRADIENTS
from ..runtime.context import RunContext
from ..runtime.guard import guarded
from . import layers
from .buffers import Call, Segment
from .layers import SingleBlock

IGNORED = ("control", "attention_mask", "ref_latents_method", "prefix_cache")  # by stock too, or only its cache's
CHECKED_BLOCKS = 2  # few enough that rounding stays far below a mistake


class Transformer21(Transformer):
    """What else we call in this network. For annotations only."""

    img_in: nn.Module
    pe_embedder: nn.Module
    modulation: nn.Module
    norm_out: nn.Module
    proj_out: nn.Module
    build_sequence: Callable[..., tuple[Tensor, Tensor, list[Segment]]]


class BaseRunner:
    def __init__(self, context: RunContext) -> None:
        self._context, self._report, self._network = context, context.report, cast(Transformer21, context.network)
        self._source = modules.source_of(self._network)
        self._blocks: list[SingleBlock] = []
        self._change_detector = ChangeDetector(self._network)
        self._report.leave_out(["text_qkv"], "Qwen-Image 2.1 has no separate text stream")

    def _refusal(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Refusal | None:
        if len(args) != len(Call._fields):
            return Refusal("ComfyUI calls the model with other arguments than the known ones", UPDATE)
        if not modules.is_own_method(self._network, "_forward"):
            return Refusal("another node pack has replaced the model's forward", modules.UNPATCH)
        if torch.is_grad_enabled():
            return GRADIENTS
        return (
            argument_refusal(kwargs, IGNORED)
            or self._own_refusal(Call(*args))
            or (kind if isinstance(kind := self._option_kind(Call(*args)), Refusal) else None)
            or prefetch.recorder_refusal()
            or guarded(self._context, "binding the blocks", self._bind)
        )

    def _own_refusal(self, call: Call) -> Refusal | None:
        raise NotImplementedError

    def _option_kind(self, call: Call) -> Hashable | Refusal:
        return self._context.state.option_kinds.of(call.options)

    def _uncached(self, stock: partial[Tensor], call: Call) -> Tensor:
        """Stock's forward on a copy of the call, which leaves its prefix cache alone."""
        call = check.copied(call)
        call = call._replace(options=self._context.state.option_kinds.watched(prefix.with_device(call.options, "off")))
        return stock(*call, prefix_cache=None) if "prefix_cache" in stock.keywords else stock(*call)

    def _bind(self) -> Refusal | None:
        if self._change_detector.changed():
            self._blocks = []
        for number, module in list(enumerate(self._network.transformer_blocks))[len(self._blocks) :]:
            block = layers.bind_block(self._context, number, module)
            if isinstance(block, Refusal):
                return block
            self._blocks.append(block)
        return None
