"""One run's use of the prefix cache: whether there may be one, where it goes, and whether the last run's will do."""

from collections.abc import Hashable, Sequence
from typing import Any

from ...kernels.backend import Refusal
from ..host import hooks, modules, prefix
from ..host.layers import has_foreign_functions
from ..host.patchers import is_patched_mid_run
from ..host.types import Options
from ..linear.decision import FORWARD_REPLACED
from ..runtime.attention import PREFERRED_ATTENTION, head_count
from ..runtime.context import RunContext
from ..runtime.fingerprint import fingerprint
from ..runtime.placement import room_for_cache
from .buffers import Call, working_memory
from .layers import SingleBlock
from .prefix_cache import Condition, Entry, PrefixCache
from .prefix_codec import PrefixCodec

FEATURE = "prefix_cache"
IN_RAM = "Some or all of the prefix cache is in host memory, and is copied to the card ahead of its use."


class PrefixCaching:
    def __init__(self, context: RunContext) -> None:
        if not isinstance(context.state.prefix_cache, PrefixCache):
            context.state.prefix_cache = PrefixCache(context.device)
        self._context, self._cache = context, context.state.prefix_cache
        self._was_reset, self._outlasts_run = False, True
        self._fingerprint: Hashable = None  # of the weights, taken once a run

    def reset(self) -> None:
        """ComfyUI does so after the last forward too, so this takes effect only if another follows."""
        self._was_reset = True

    def finish(self) -> None:
        self._cache.finish()

    def is_allowed(self, options: Options) -> bool:
        if self._was_reset:  # by another pack, which has changed something that we cannot see
            self._was_reset, self._outlasts_run = False, False
            self._cache.clear()
        if prefix.cache_settings(options)[0] == "off":
            reason = "its device is set to off"
        elif hooks.block_replacements(options):
            reason = "a block replacement may change the prefix at every step"
        elif is_patched_mid_run(self._context.patcher):
            reason = "weights change during this run"
        elif not getattr(self._context.network, "prefix_cache_enabled", True):
            reason = "ComfyUI or another node pack has turned it off"
        else:
            return True
        self._context.report.leave_out([FEATURE], reason)
        return False

    def find(self, call: Call, blocks: Sequence[SingleBlock]) -> Entry | None:
        condition = _condition(call)
        entry = self._cache.find(condition) or self._cache.recall(condition, self._key(call.options, blocks))
        return entry and self._noted(entry)

    def create(self, call: Call, blocks: Sequence[SingleBlock], rows: int) -> Entry | None:
        context, (device, precision) = self._context, prefix.cache_settings(call.options)
        network, heads = context.network, head_count(context.network)
        codec = PrefixCodec((2, len(call.x), rows, heads, network.inner_dim // heads), context.policy.dtype, precision)
        working = working_memory(context, call.x, rows) + context.loras.buffer.size
        vram = None if device == "cpu" else room_for_cache(context.patcher, context.plan, working, device == "gpu")
        entry = self._cache.create(_condition(call), self._key(call.options, blocks), codec, len(blocks), vram)
        if isinstance(entry, Refusal):
            context.report.count(FEATURE, entry, len(blocks))
            return None
        return self._noted(entry)

    def _noted(self, entry: Entry) -> Entry:
        if entry.store.blocks_in_ram:
            self._context.report.note(IN_RAM)
        return entry

    def _key(self, options: Options, blocks: Sequence[SingleBlock]) -> Hashable:
        """All that a prefix depends on besides its condition. None if other packs' code has a hand in it."""
        context, linears = self._context, [linear for block in blocks for linear in block.linears]
        around = (part for part in context.network.children() if part is not context.network.transformer_blocks)
        embedders = [module for part in around for module in part.modules()]
        own = ("comfy.", "torch.", type(context.network).__module__)
        layers: list[Any] = [*embedders, *(linear.original for linear in linears)]
        layers += [norm for block in blocks for norm in (block.layers.norm_q, block.layers.norm_k)]
        kind = context.state.option_kinds.of(options)
        if (
            not self._outlasts_run
            or isinstance(kind, Refusal)
            or hooks.ATTENTION_OVERRIDE in options
            or not all(modules.is_unmodified(module, own) for module in embedders)
            or any(linear.why_own_forward is FORWARD_REPLACED for linear in linears)
            or any(has_foreign_functions(layer) for layer in layers if hasattr(layer, "bias_function"))
        ):
            return None
        chosen = [getattr(modules.child(block.layers.attn, PREFERRED_ATTENTION), "function", None) for block in blocks]
        attention = modules.helper_of(context.network, "optimized_attention"), *chosen
        self._fingerprint = self._fingerprint or fingerprint(layers)
        weights, layouts = (context.state.weights_key, self._fingerprint), [block.layout for block in blocks]
        return weights, context.policy, prefix.cache_settings(options), kind, attention, *layouts


def _condition(call: Call) -> Condition:
    return Condition(tuple(call.x.shape), tuple(call.image_slots or ()), [call.context, *(call.ref_latents or ())])
