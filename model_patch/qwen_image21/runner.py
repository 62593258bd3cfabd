"""Qwen-Image 2.1's forward. ComfyUI's embedders and last layer run as they are; the loop and its cache are ours."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from ...kernels.backend import Refusal
from ..host import hooks, modules, overrides
from ..host.patchers import is_repatched
from ..host.sampling import stop_if_cancelled
from ..host.types import Executor, Options, Transformer
from ..host.version import UPDATE, argument_refusal, missing_from
from ..report import features
from ..report.counters import BLOCK
from ..runtime import check
from ..runtime.attention import Attention, head_count
from ..runtime.blocks import GRADIENTS
from ..runtime.context import RunContext
from . import layers
from .buffers import PrefixPass, Segment, TargetPass
from .layers import SingleBlock
from .prefix_cache import Condition, Entry, PrefixCache

IGNORED = ("control", "attention_mask", "ref_latents_method", "prefix_cache")  # by stock too, or only its cache's
# ComfyUI's block calls these, and ours does their work itself.
HELPERS = ("block_causal_attention", "prefix_cached_attention", "_modulated_norm", "_gated_residual")
CACHE_OPTIONS = "qwen_image21_cache"
CHECKED_BLOCKS = 2  # few enough that rounding stays far below a mistake
NOT_EXACT = "mode exact leaves Qwen-Image 2.1 to ComfyUI, whose fused kernels round in their own way"


class Call(NamedTuple):
    x: Tensor
    timesteps: Tensor
    context: Tensor
    ref_latents: Sequence[Tensor] | None
    image_slots: Sequence[int] | None
    options: Options


class Transformer21(Transformer):
    """What else we call in this network. For annotations only."""

    img_in: nn.Module
    pe_embedder: nn.Module
    modulation: nn.Module
    norm_out: nn.Module
    proj_out: nn.Module
    build_sequence: Callable[..., tuple[Tensor, Tensor, list[Segment]]]


class SingleStream:
    def __init__(self, context: RunContext) -> None:
        self._context, self._report, self._network = context, context.report, cast(Transformer21, context.network)
        self._source = modules.source_of(self._network)
        self._cache = PrefixCache(context.patcher, context.report)
        self._blocks: list[SingleBlock] = []
        self._interference = modules.Interference(self._network.transformer_blocks)
        self._overrides = ExitStack()
        self._overrides.enter_context(overrides.on_prefix_reset(self._network, self._cache.free))
        self._report.leave_out(["text_qkv"], "Qwen-Image 2.1 has no separate text stream")
        if context.policy.mode == "exact":
            self._report.leave_out(features.CORE[1:], NOT_EXACT)

    def close(self) -> None:
        self._overrides.close()
        self._cache.free()

    def forward(self, executor: Executor[Transformer], *args: Any, **kwargs: Any) -> Tensor:
        count = len(self._network.transformer_blocks)
        if self._context.policy.mode == "exact":
            self._report.count_stock_by_design(Refusal(NOT_EXACT), count)
            return executor(*args, **kwargs)
        if refusal := self._refusal(args, kwargs) or self._check(Call(*args), partial(executor, **kwargs)):
            self._report.count(BLOCK, refusal, count)
            return executor(*args, **kwargs)
        return self._run(Call(*args), self._blocks)

    def _refusal(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Refusal | None:
        if len(args) != len(Call._fields):
            return Refusal("ComfyUI calls the model with other arguments than the known ones", UPDATE)
        network = self._network
        if not modules.is_own_method(network, "_forward"):
            return Refusal("another node pack has replaced the model's forward", modules.UNPATCH)
        if not (modules.is_own_method(network, "build_sequence") and modules.is_plain(network.pe_embedder)):
            return Refusal("another node pack sets the positions, which may then change at every step", modules.UNPATCH)
        if torch.is_grad_enabled():
            return GRADIENTS
        unknown = missing_from(self._source, "optimized_attention") or argument_refusal(kwargs, IGNORED)
        return (
            unknown or modules.replaced_in(self._source, *HELPERS) or hooks.hook_refusal(args[-1], ()) or self._bind()
        )

    def _bind(self) -> Refusal | None:
        if self._interference.changed():
            self._blocks.clear()
        for number, module in list(enumerate(self._network.transformer_blocks))[len(self._blocks) :]:
            block = layers.bind(self._context, number, module)
            if isinstance(block, Refusal):
                return block
            self._blocks.append(block)
        return None

    def _check(self, call: Call, stock: partial[Tensor]) -> Refusal | None:
        """Compares whole forwards through the first blocks, which covers the sequence, masks and embedding too."""
        context, blocks = self._context, self._blocks[:CHECKED_BLOCKS]
        overridden = hooks.ATTENTION_OVERRIDE in call.options
        key = (context.policy, *(block.layout for block in blocks), len(call.ref_latents or ()), overridden)
        if key in context.state.verdicts:
            return context.state.verdicts[key]
        call = call._replace(options=call.options | {CACHE_OPTIONS: {"device": "off"}})
        with overrides.first_blocks_only(self._network, len(blocks)), context.checking():
            outcome = check.first_use(
                context,
                key,
                [linear for block in blocks for linear in block.linears],
                given=lambda: [self._run(call, [])],
                ours=lambda: [self._run(call, blocks)],
                stock=lambda: [stock(*call, prefix_cache=None) if "prefix_cache" in stock.keywords else stock(*call)],
            )
        return outcome if isinstance(outcome, Refusal) else None

    def _run(self, call: Call, blocks: list[SingleBlock]) -> Tensor:
        context, network, x = self._context, self._network, call.x
        temb, modulation = self._modulation(call.timesteps, x.dtype)
        attend = partial(Attention, context, self._source.optimized_attention, head_count(self._network), call.options)
        references, slots = list(call.ref_latents or ()), list(call.image_slots or ())
        condition = Condition(tuple(x.shape), tuple(slots), [call.context, *references])

        caches = blocks is self._blocks and self._may_cache(call.options)
        entry, prefix = self._cache.find(condition) if caches else None, None
        if entry is not None and entry.table is not None:
            target, table, length = network.img_in(x.flatten(2).transpose(1, 2)), entry.table, entry.rows
        else:
            sequence, whole_table, segments = network.build_sequence(x, call.context, references, slots)
            length = sequence.shape[1] - x.shape[2] * x.shape[3]
            target, table = sequence[:, length:], whole_table[:, length:]
            prefix = PrefixPass(
                context, sequence[:, :length], modulation[-1:], whole_table[:, :length], segments[:-1], attend
            )
            entry = self._new_entry(condition, length, call.options) if caches else None

        rows = TargetPass(context, target, modulation[:-1], table, length, attend)
        for block in blocks:
            stop_if_cancelled()
            call.options.update(total_blocks=len(blocks), block_type="single", block_index=block.number)
            last = block is blocks[-1]
            rows.advance(block, self._keys_values(block, last, prefix, entry, rows.x), last)
        if entry is not None and prefix is not None:
            entry.table = table.clone()
        out: Tensor = network.proj_out(network.norm_out(rows.x, temb[:-1]))
        return out.transpose(1, 2).reshape(len(x), -1, *x.shape[2:])

    def _modulation(self, timesteps: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The embedding, and [B + 1, 4, D] scales and gates. The last row is timestep zero, for the prefix."""
        rounded = (timesteps * 1000).to(dtype) / 1000  # in two steps, as the model was trained
        temb = self._network.time_text_embed(nn.functional.pad(rounded, (0, 1)), dtype)
        modulation = self._network.modulation(temb).unflatten(-1, (4, -1))
        modulation[:, 1::2].tanh_()
        return temb, modulation

    def _may_cache(self, options: Options) -> bool:
        if options.get(CACHE_OPTIONS, {}).get("device") == "off":
            reason = "its device is set to off"
        elif is_repatched(self._context.patcher):
            reason = "weights change during this run"
        elif not getattr(self._network, "prefix_cache_enabled", True):
            reason = "ComfyUI or another node pack has turned it off"
        else:
            return True
        self._report.leave_out(["prefix_cache"], reason)
        return False

    def _new_entry(self, condition: Condition, length: int, options: Options) -> Entry | None:
        wishes, heads = options.get(CACHE_OPTIONS, {}), head_count(self._network)
        shape = (len(self._blocks), 2, condition.target[0], length, heads, self._network.inner_dim // heads)
        entry = self._cache.create(condition, shape, self._context.policy.dtype, wishes)
        if isinstance(entry, Refusal):
            self._report.count("prefix_cache", entry, len(self._blocks))
            return None
        return entry

    def _keys_values(
        self, block: SingleBlock, last: bool, prefix: PrefixPass | None, entry: Entry | None, like: Tensor
    ) -> Tensor:
        if prefix is None:
            self._report.count("prefix_cache")
        elif entry is None:
            return prefix.advance(block, last)
        else:
            entry.put(block.number, prefix.advance(block, last))
        assert entry is not None
        return entry.get(block.number, like)  # also on the first step, so that a quantised cache serves all alike
