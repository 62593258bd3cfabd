"""Qwen-Image 2.1's forward. ComfyUI's embedders and last layer run as they are; the loop and its cache are ours."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import comfy.model_management
import torch
from torch import Tensor, nn

from ...kernels.backend import Refusal
from ..host import modules as foreign
from ..host import version as host
from ..host.overrides import overriding
from ..report import features
from ..runtime import check
from ..runtime.attention import Attention
from ..runtime.context import Plan
from ..runtime.placement import is_repatched
from . import layers as single_layers
from .block import Block
from .buffers import PrefixPass, TargetPass
from .prefix_cache import Condition, Entry, PrefixCache

IGNORED = ("control", "attention_mask", "ref_latents_method", "prefix_cache")  # by the host too, or only its cache's
HELPERS = (
    "block_causal_attention",
    "prefix_cached_attention",
    "_modulated_norm",
    "_gated_residual",
)  # we run past them
CACHE_OPTIONS = "qwen_image21_cache"
CHECKED_BLOCKS = 2  # few enough that rounding stays far below a mistake
NOT_EXACT = "mode exact leaves Qwen-Image 2.1 to ComfyUI, whose fused kernels round in their own way"


class Call(NamedTuple):
    x: Tensor
    timesteps: Tensor
    context: Tensor
    ref_latents: Sequence[Tensor] | None
    image_slots: Sequence[int] | None
    options: host.Options


class SingleStream:
    layer_roles = staticmethod(single_layers.roles)

    def __init__(self, plan: Plan, model: Any) -> None:
        self._plan, self._model = plan, model
        self._home = sys.modules[type(model).__module__]
        self._cache = PrefixCache(plan.patcher, plan.notes)
        self._blocks: list[Block] = []
        self._interference = foreign.Interference(model.transformer_blocks)
        self._overrides = ExitStack()
        if reset := getattr(model, "reset_prefix_cache", None):  # other packs call it when they change the prefix
            self._overrides.enter_context(overriding("reset_prefix_cache", [(model, partial(self._reset, reset))]))
        plan.ops.off["text_qkv"] = "Qwen-Image 2.1 has no separate text stream"
        if plan.settings.mode == "exact":
            plan.ops.off |= dict.fromkeys(features.CORE[1:], NOT_EXACT)

    @staticmethod
    def modulation_layers(model: Any) -> list[str]:
        return []  # one small layer serves all blocks

    def close(self) -> None:
        self._overrides.close()
        self._cache.free()

    def _reset(self, reset: Any, *args: Any, **kwargs: Any) -> None:
        self._cache.free()
        reset(*args, **kwargs)

    def forward(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        count = len(self._model.transformer_blocks)
        if self._plan.settings.mode == "exact":
            self._plan.ops.tally["block", Refusal(NOT_EXACT)] += count  # by design, so no fallback is reported
            return executor(*args, **kwargs)
        if refusal := self._refusal(args, kwargs) or self._check(Call(*args), partial(executor, **kwargs)):
            self._plan.ops.count("block", refusal, count)
            return executor(*args, **kwargs)
        return self._run(Call(*args), self._blocks)

    def _refusal(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Refusal | None:
        if len(args) != len(Call._fields):
            return Refusal("ComfyUI calls the model with other arguments than the known ones", host.UPDATE)
        model = self._model
        if not foreign.is_own_method(model, "_forward"):
            return Refusal("another node pack has replaced the model's forward", foreign.UNPATCH)
        if not (foreign.is_own_method(model, "build_sequence") and foreign.is_plain(model.pe_embedder)):
            return Refusal("another node pack sets the positions, which may then change at every step", foreign.UNPATCH)
        if torch.is_grad_enabled():
            return host.GRADIENTS
        unknown = host.missing_from(self._home, "optimized_attention") or host.argument_refusal(kwargs, IGNORED)
        return unknown or foreign.replaced_in(self._home, *HELPERS) or host.hook_refusal(args[-1], ()) or self._bind()

    def _bind(self) -> Refusal | None:
        if self._interference.changed():
            self._blocks.clear()
        for index, module in list(enumerate(self._model.transformer_blocks))[len(self._blocks) :]:
            block = single_layers.bind(self._plan, index, module, self._home.__name__)
            if isinstance(block, Refusal):
                return block
            self._blocks.append(block)
        return None

    def _check(self, call: Call, stock: Any) -> Refusal | None:
        """Compares whole forwards through the first blocks, which covers the sequence, masks and embedding too."""
        plan, model, blocks = self._plan, self._model, self._blocks[:CHECKED_BLOCKS]
        overridden = "optimized_attention_override" in call.options
        kind = (plan.signature, *(block.kind for block in blocks), len(call.ref_latents or ()), overridden)
        if kind in plan.engine.verdicts:
            return plan.engine.verdicts[kind]
        call = call._replace(options=call.options | {CACHE_OPTIONS: {"device": "off"}})
        shortened = model._modules | {"transformer_blocks": nn.ModuleList(model.transformer_blocks[: len(blocks)])}
        with overriding("_modules", [(model, shortened)]), plan.checking():
            outcome = check.first_use(
                plan,
                kind,
                given=lambda: [self._run(call, [])],
                ours=lambda: [self._run(call, blocks)],
                stock=lambda: [stock(*call, prefix_cache=None) if "prefix_cache" in stock.keywords else stock(*call)],
                layers=[layer for block in blocks for layer in block.own_layers],
                eight_bit=any(block.coarse for block in blocks),
            )
        return outcome if isinstance(outcome, Refusal) else None

    def _run(self, call: Call, blocks: list[Block]) -> Tensor:
        plan, model, x = self._plan, self._model, call.x
        temb, modulation = self._modulation(call.timesteps, x.dtype)
        attend = partial(Attention, plan, self._home.optimized_attention, self._blocks[0].attn.heads, call.options)
        references, slots = list(call.ref_latents or ()), list(call.image_slots or ())
        condition = Condition(tuple(x.shape), tuple(slots), [call.context, *references])

        caches = blocks is self._blocks and self._may_cache(call.options)
        entry, prefix = self._cache.find(condition) if caches else None, None
        if entry is not None and entry.table is not None:
            target, table, length = model.img_in(x.flatten(2).transpose(1, 2)), entry.table, entry.rows
        else:
            sequence, whole_table, segments = model.build_sequence(x, call.context, references, slots)
            length = sequence.shape[1] - x.shape[2] * x.shape[3]
            target, table = sequence[:, length:], whole_table[:, length:]
            prefix = PrefixPass(
                plan, sequence[:, :length], modulation[-1:], whole_table[:, :length], segments[:-1], attend
            )
            entry = self._new_entry(condition, length, call.options) if caches else None

        rows = TargetPass(plan, target, modulation[:-1], table, length, attend)
        for block in blocks:
            comfy.model_management.throw_exception_if_processing_interrupted()
            call.options.update(total_blocks=len(blocks), block_type="single", block_index=block.number)
            last = block is blocks[-1]
            rows.advance(block, self._keys_values(block, last, prefix, entry, rows.x), last)
        if entry is not None and prefix is not None:
            entry.table = table.clone()
        out: Tensor = model.proj_out(model.norm_out(rows.x, temb[:-1]))
        return out.transpose(1, 2).reshape(len(x), -1, *x.shape[2:])

    def _modulation(self, timesteps: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The embedding, and [B + 1, 4, D] scales and gates. The last row is timestep zero, for the prefix."""
        rounded = (timesteps * 1000).to(dtype) / 1000  # in two steps, as the model was trained
        temb = self._model.time_text_embed(nn.functional.pad(rounded, (0, 1)), dtype)
        modulation = self._model.modulation(temb).unflatten(-1, (4, -1))
        modulation[:, 1::2].tanh_()
        return temb, modulation

    def _may_cache(self, options: host.Options) -> bool:
        off = self._plan.ops.off
        if options.get(CACHE_OPTIONS, {}).get("device") == "off":
            off["prefix_cache"] = "its device is set to off"
        elif is_repatched(self._plan.patcher):
            off["prefix_cache"] = "weights change during this run"
        elif not getattr(self._model, "prefix_cache_enabled", True):
            off["prefix_cache"] = "ComfyUI or another node pack has turned it off"
        else:
            return True
        return False

    def _new_entry(self, condition: Condition, length: int, options: host.Options) -> Entry | None:
        plan, wishes, heads = self._plan, options.get(CACHE_OPTIONS, {}), self._blocks[0].attn.heads
        shape = (len(self._blocks), 2, condition.target[0], length, heads, self._model.inner_dim // heads)
        entry = self._cache.create(condition, shape, plan.dtype, wishes)
        if isinstance(entry, Refusal):
            plan.ops.count("prefix_cache", entry, len(self._blocks))
            return None
        return entry

    def _keys_values(
        self, block: Block, last: bool, prefix: PrefixPass | None, entry: Entry | None, like: Tensor
    ) -> Tensor:
        if prefix is None:
            self._plan.ops.count("prefix_cache")
        elif entry is None:
            return prefix.advance(block, last)
        else:
            entry.put(block.number, prefix.advance(block, last))
        assert entry is not None
        return entry.get(block.number, like)  # also on the first step, so that a quantised cache serves all alike
