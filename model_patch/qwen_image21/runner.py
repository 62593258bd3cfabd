"""Qwen-Image 2.1's forward. ComfyUI's embedders and last layer run as they are; the loop and its cache are ours."""

import math
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels import compiling
from ...kernels.backend import Refusal
from ..host import hooks, modules, overrides, prefetch, prefix
from ..host.interception import weights_hidden
from ..host.sampling import stop_if_cancelled
from ..host.types import Executor, Transformer
from ..host.version import missing_from
from ..linear.apply import why_own_forward
from ..report.counters import BLOCK, STREAMED_BYTES
from ..runtime import check, products
from ..runtime.attention import head_count
from ..runtime.blocks import on_card
from ..runtime.context import RunContext
from ..runtime.guard import guarded
from ..runtime.speedup import MAX_ROWS, Benchmark, BlockTimer
from .base_runner import CHECKED_BLOCKS, BaseRunner
from .buffers import Call, Forward, FullSequence, PrefixPass, TargetPass
from .caching import PrefixCaching
from .crop import cropped
from .layers import SingleBlock
from .replacements import ReplacedBlocks

# ComfyUI's block calls these, and ours does their work itself.
HELPERS = ("block_causal_attention", "prefix_cached_attention", "_modulated_norm", "_gated_residual")


class SingleStreamRunner(BaseRunner):
    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._caching, self._timer = PrefixCaching(context), BlockTimer(context)
        self._overrides = ExitStack()
        self._overrides.enter_context(overrides.on_prefix_reset(self._network, self._caching.reset))
        context.imply_int8_attention()

    def close(self) -> None:
        self._overrides.close()
        self._caching.finish()

    def forward(self, executor: Executor[Transformer], *args: Any, **kwargs: Any) -> Tensor:
        with prefetch.malloc_graph_paused():
            refusal = self._refusal(args, kwargs) or self._check(Call(*args), partial(executor, **kwargs))
            outcome = refusal or self._attempt(Call(*args))
        if not isinstance(outcome, Refusal):
            return outcome
        self._report.count(BLOCK, outcome, len(self._network.transformer_blocks))
        if len(args) == len(Call._fields):
            args = (*args[:-1], prefix.for_fallback(self._context.patcher, args[-1]))
        return executor(*args, **kwargs)

    def _own_refusal(self, call: Call) -> Refusal | None:
        network = self._network
        if not (modules.is_own_method(network, "build_sequence") and modules.is_unmodified(network.pe_embedder)):
            return Refusal("another node pack sets the positions, which may then change at every step", modules.UNPATCH)
        changed = modules.replaced_in(self._source, *HELPERS) or hooks.hook_refusal(call.options, [hooks.REPLACEMENTS])
        return missing_from(self._source, "optimized_attention") or changed

    def _check(self, call: Call, stock: partial[Tensor]) -> Refusal | None:
        """Compares whole forwards through the first blocks, which covers the sequence, masks and embedding too."""
        context, blocks = self._context, self._blocks[:CHECKED_BLOCKS]
        hooked = (hooks.ATTENTION_OVERRIDE in call.options, *hooks.hook_names(call.options))
        layouts = (block.layout for block in blocks)
        launches = (context.policy, context.attends_in_8_bits, *layouts, len(call.ref_latents or ()), hooked)
        key = (launches, self._option_kind(call))
        linears = [linear for block in blocks for linear in block.linears]
        refusal = context.state.verdicts.get(key)
        if key not in context.state.verdicts:
            with overrides.first_blocks_only(self._network, len(blocks)):
                refusal = check.first_use(context, key, linears, partial(self._trial, call, blocks, stock))
        if refusal and context.attends_in_8_bits and context.int8_attention_is_implied:
            context.do_without_int8_attention(refusal.reason)
            return self._check(call, stock)
        if refusal is None and self._timer.is_due(launches, call.x[:, 0].numel()):
            self._timer.time(linears, partial(self._benchmark, call, blocks))
        return refusal

    def _benchmark(self, whole: Call, blocks: list[SingleBlock]) -> Benchmark:
        """The target's rows against a prefix that is cached, as in every step but the first."""
        call = check.copied(cropped(whole, blocks[0], max(math.isqrt(MAX_ROWS // len(whole.x)), 1)))
        forward = self._lay_out(call)
        assert forward.prefix is not None
        assert forward.whole is not None
        target, keys_values = forward.target, forward.prefix.advance(blocks[0], last=True)
        target.attention.go_straight_to_cudnn()
        x, modulation = target.rows.x.clone(), forward.stock_modulation()
        table = forward.whole.table[:, keys_values.shape[2] :]
        by_head = keys_values.unflatten(-1, (head_count(self._network), -1))
        attend = self._source.prefix_cached_attention(*by_head, call.options)

        def ours() -> Tensor:
            for block in blocks:
                target.advance(block, keys_values, last=False)
            return target.rows.x

        def theirs() -> Tensor:
            for block in blocks:
                block.module(x, modulation, table, attend, 0, call.options)  # in place
            return x

        return Benchmark(ours, theirs)

    def _trial(self, whole: Call, blocks: list[SingleBlock], stock: partial[Tensor]) -> check.Trial:
        """Attention is compared in the first block, where both sides have the same input."""
        context, call = self._context, cropped(whole, blocks[0])
        if not any(why_own_forward(block.linears) for block in blocks):  # another pack's code must not see that rubbish
            with compiling.compile_only(context.device):
                self._on_a_copy(call, blocks)

        def ours() -> check.Outputs:
            forward = self._lay_out(check.copied(call))
            assert forward.prefix is not None
            forward.target.advance(blocks[0], forward.prefix.advance(blocks[0], last=False), last=False)
            attended = [forward.prefix.rows.attended, forward.target.rows.attended.clone()]
            with products.recorded(context, [linear for block in blocks for linear in block.linears]) as recording:
                return check.Outputs([self._on_a_copy(call, blocks)], attended, recording)

        def theirs() -> check.Outputs:
            last = [block.layers.mlp_out.original for block in blocks if block.layers.mlp_out.rounds_to_8_bits]
            with check.inputs_of(projections[:1]) as (attended,), weights_hidden(self._network, last):
                out = self._uncached(stock, call)
            return check.Outputs([out], attended[0].tensor_split([-call.x.shape[2] * call.x.shape[3]], dim=1))

        projections = [block.layers.out.original for block in blocks]
        return check.Trial(lambda: [self._on_a_copy(call, [])], ours, theirs, projections)

    def _on_a_copy(self, call: Call, blocks: list[SingleBlock]) -> Tensor:
        """Our forward calls ComfyUI's embedders, which may write into their inputs."""
        own = check.copied(call)
        return self._run(own, self._lay_out(own), blocks)

    def _attempt(self, call: Call) -> Tensor | Refusal:
        forward = guarded(self._context, "laying out the blocks", partial(self._lay_out, call))
        return forward if isinstance(forward, Refusal) else self._run(call, forward, self._blocks)

    def _lay_out(self, call: Call) -> Forward:
        context, network, x, options = self._context, self._network, call.x, call.options
        temb, modulation = self._modulation(call.timesteps, x.dtype)
        caches = not context.is_checking and self._caching.is_allowed(options)
        entry, whole, first = self._caching.find(call, self._blocks) if caches else None, None, None
        if entry is not None and entry.table is not None:
            target, table, length = network.img_in(x.flatten(2).transpose(1, 2)), entry.table, entry.rows
        else:
            references, slots = list(call.ref_latents or ()), list(call.image_slots or ())
            whole = FullSequence(*network.build_sequence(x, call.context, references, slots))
            length = whole.x.shape[1] - x.shape[2] * x.shape[3]
            target, table = whole.x[:, length:], whole.table[:, length:]
            entry = self._caching.create(call, self._blocks, length) if caches else None
            first = PrefixPass(
                context, whole.x[:, :length], modulation[-1:], whole.table[:, :length], whole.segments[:-1], options
            )
        rows = TargetPass(context, target, modulation[:-1], table, length, options)
        return Forward(temb, modulation, whole, first, rows, entry)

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
                with on_card(self._context, block) if forward.prefix else nullcontext():  # one copy for both passes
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

    def _keys_values(self, block: SingleBlock, last: bool, forward: Forward) -> Tensor:
        entry = forward.entry
        if forward.prefix is not None:
            keys_values = forward.prefix.advance(block, last)
            return keys_values if entry is None else entry.put(block.number, keys_values)
        assert entry is not None
        self._report.count("prefix_cache")
        self._report.count(STREAMED_BYTES, calls=entry.store.size_in_ram(block.number))
        return entry.get(block.number)
