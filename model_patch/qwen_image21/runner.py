"""Qwen-Image 2.1's forward. ComfyUI's embedders and last layer run as they are; the loop and its cache are ours."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from ...kernels.backend import Refusal
from ..host import hooks, modules, overrides, prefetch
from ..host.interference import Interference
from ..host.patchers import is_repatched
from ..host.sampling import stop_if_cancelled
from ..host.types import Executor, Options, Transformer
from ..host.version import UPDATE, argument_refusal, missing_from
from ..report import features
from ..report.counters import BLOCK
from ..runtime import check
from ..runtime.attention import head_count
from ..runtime.blocks import GRADIENTS
from ..runtime.context import RunContext
from ..runtime.guard import guarded
from ..runtime.speedup import MOST_ROWS, Race, Stopwatch
from . import layers
from .buffers import Call, Forward, PrefixPass, Segment, TargetPass, Whole
from .crop import cropped
from .layers import SingleBlock
from .prefix_cache import Condition, Entry, PrefixCache
from .replacements import ReplacedBlocks

IGNORED = ("control", "attention_mask", "ref_latents_method", "prefix_cache")  # by stock too, or only its cache's
# ComfyUI's block calls these, and ours does their work itself.
HELPERS = ("block_causal_attention", "prefix_cached_attention", "_modulated_norm", "_gated_residual")
CACHE_OPTIONS = "qwen_image21_cache"
CHECKED_BLOCKS = 2  # few enough that rounding stays far below a mistake
NOT_EXACT = "mode exact leaves Qwen-Image 2.1 to ComfyUI, whose fused kernels round in their own way"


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
        self._interference = Interference(self._network)
        self._stopwatch = Stopwatch(context)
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
        with prefetch.unrecorded():
            refusal = self._refusal(args, kwargs) or self._check(Call(*args), partial(executor, **kwargs))
            outcome = refusal or self._attempt(Call(*args))
        if isinstance(outcome, Refusal):
            self._report.count(BLOCK, outcome, count)
            return executor(*args, **kwargs)
        return outcome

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
        changed = modules.replaced_in(self._source, *HELPERS) or hooks.hook_refusal(args[-1], [hooks.REPLACEMENTS])
        return (
            unknown
            or changed
            or prefetch.recorder_refusal()
            or guarded(self._context, "binding the blocks", self._bind)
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
        hooked = (hooks.ATTENTION_OVERRIDE in call.options, *hooks.hook_names(call.options))
        layouts = (block.layout for block in blocks)
        key = (context.policy, context.attends_in_8_bits, *layouts, len(call.ref_latents or ()), hooked)
        linears = [linear for block in blocks for linear in block.linears]
        if key not in context.state.verdicts:
            with overrides.first_blocks_only(self._network, len(blocks)):
                if refusal := check.first_use(context, key, linears, partial(self._trial, call, blocks, stock)):
                    return refusal
        refusal = context.state.verdicts.get(key)
        if refusal is None and self._stopwatch.is_due(key, call.x[:, 0].numel()):
            with overrides.first_blocks_only(self._network, len(blocks)):
                self._stopwatch.time(linears, partial(self._race, call, blocks, stock))
        return refusal

    def _race(self, whole: Call, blocks: list[SingleBlock], stock: partial[Tensor]) -> Race:
        """Whole forwards through the first blocks. The prefix is cut short, as the cache spares it from later steps."""
        call = cropped(whole, blocks[0].module, max(math.isqrt(MOST_ROWS // len(whole.x)), 1))
        return Race(lambda: self._run(call, self._lay_out(call), blocks), partial(_uncached, stock, call))

    def _trial(self, whole: Call, blocks: list[SingleBlock], stock: partial[Tensor]) -> check.Trial:
        """Attention is compared in the first block, where both sides have the same input."""
        call = cropped(whole, blocks[0].module)

        def ours() -> check.Outputs:
            forward = self._lay_out(call)
            assert forward.prefix is not None
            forward.target.advance(blocks[0], forward.prefix.advance(blocks[0], last=False), last=False)
            attended = [forward.prefix.rows.attended, forward.target.rows.attended.clone()]
            return check.Outputs([self._run(call, self._lay_out(call), blocks)], attended)

        def theirs() -> check.Outputs:
            with check.inputs_of([blocks[0].layers.out.original]) as (attended,):
                out = _uncached(stock, call)
            return check.Outputs([out], attended[0].tensor_split([-call.x.shape[2] * call.x.shape[3]], dim=1))

        return check.Trial(lambda: [self._run(call, self._lay_out(call), [])], ours, theirs)

    def _attempt(self, call: Call) -> Tensor | Refusal:
        forward = guarded(self._context, "laying out the blocks", partial(self._lay_out, call))
        return forward if isinstance(forward, Refusal) else self._run(call, forward, self._blocks)

    def _lay_out(self, call: Call) -> Forward:
        context, network, x, options = self._context, self._network, call.x, call.options
        temb, modulation = self._modulation(call.timesteps, x.dtype)
        references, slots = list(call.ref_latents or ()), list(call.image_slots or ())
        condition = Condition(tuple(x.shape), tuple(slots), [call.context, *references])

        caches = not context.is_checking and self._may_cache(options)
        entry, whole, prefix = self._cache.find(condition) if caches else None, None, None
        if entry is not None and entry.table is not None:
            target, table, length = network.img_in(x.flatten(2).transpose(1, 2)), entry.table, entry.rows
        else:
            whole = Whole(*network.build_sequence(x, call.context, references, slots))
            length = whole.x.shape[1] - x.shape[2] * x.shape[3]
            target, table = whole.x[:, length:], whole.table[:, length:]
            prefix = PrefixPass(
                context, whole.x[:, :length], modulation[-1:], whole.table[:, :length], whole.segments[:-1], options
            )
            entry = self._new_entry(condition, length, options) if caches else None
        rows = TargetPass(context, target, modulation[:-1], table, length, options)
        return Forward(temb, modulation, whole, prefix, rows, entry)

    def _run(self, call: Call, forward: Forward, blocks: list[SingleBlock]) -> Tensor:
        network, x, target = self._network, call.x, forward.target
        replaced = (
            ReplacedBlocks(self._context, forward, call.options) if hooks.block_replacements(call.options) else None
        )
        for block in blocks:
            stop_if_cancelled()
            call.options.update(total_blocks=len(blocks), block_type="single", block_index=block.number)
            last = block is blocks[-1]
            if replaced:
                replaced.advance(block, last)
            else:
                target.advance(block, self._keys_values(block, last, forward), last)
        if forward.entry is not None and forward.whole is not None:
            forward.entry.table = forward.whole.table[:, forward.entry.rows :].clone()
        hidden = replaced.target if replaced else target.rows.x
        out: Tensor = network.proj_out(network.norm_out(hidden, forward.temb[:-1]))
        return out.transpose(1, 2).reshape(len(x), -1, *x.shape[2:])

    def _modulation(self, timesteps: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The embedding, and the scales and gates."""
        rounded = (timesteps * 1000).to(dtype) / 1000  # in two steps, as the model was trained
        temb = self._network.time_text_embed(nn.functional.pad(rounded, (0, 1)), dtype)
        modulation = self._network.modulation(temb).unflatten(-1, (4, -1))
        modulation[:, 1::2].tanh_()
        return temb, modulation

    def _may_cache(self, options: Options) -> bool:
        if options.get(CACHE_OPTIONS, {}).get("device") == "off":
            reason = "its device is set to off"
        elif hooks.block_replacements(options):
            reason = "a block replacement may change the prefix at every step"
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

    def _keys_values(self, block: SingleBlock, last: bool, forward: Forward) -> Tensor:
        prefix, entry, like = forward.prefix, forward.entry, forward.target.rows.x
        if prefix is None:
            self._report.count("prefix_cache")
        elif entry is None:
            return prefix.advance(block, last)
        else:
            entry.put(block.number, prefix.advance(block, last))
        assert entry is not None
        return entry.get(block.number, like)  # also on the first step, so that a quantised cache serves all alike


def _uncached(stock: partial[Tensor], call: Call) -> Tensor:
    call.options[CACHE_OPTIONS] = {"device": "off"}
    return stock(*call, prefix_cache=None) if "prefix_cache" in stock.keywords else stock(*call)
