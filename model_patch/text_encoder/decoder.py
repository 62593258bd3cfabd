"""The decoder for one encoding. With pictures, it runs only the rows that the last prompt's prefix does not cover."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ...kernels.backend import Refusal
from ..host.layers import has_foreign_functions
from ..runtime.blocks import Block
from .attention import Attention, Causal, Masked
from .block import Layers
from .linear_layers import FEW_ROWS
from .prefix import DecoderInputs, Outputs, SharedPrefix
from .report import SHARED
from .tower import OTHER_INPUT, Call, Tower, TowerRefusedError


class Decoder(Tower):
    _causal: Causal | None = None
    _keys_values: Tensor | None = None  # the prefix's, [blocks, rows, heads, width]

    def decode(
        self,
        prefix: SharedPrefix,
        weights: Callable[[], Hashable],
        stock: Callable[..., Outputs],
        *args: Any,
        **kwargs: Any,
    ) -> Outputs:
        """Stands in for `stock`, ComfyUI's loop over the blocks. `weights` gives a key that changes with them."""
        prompt = DecoderInputs.of(args, kwargs)
        if prompt is None:
            return stock(*args, **kwargs)
        context, heads = self._context, self._blocks[0].layers.heads
        causal = Causal(prompt.prefix_rows, prompt.later_rows, context.device, context.policy.dtype)

        def run(arguments: dict[str, Any], prefix_rows: int, keys_values: Tensor | None) -> Outputs:
            self._causal, self._keys_values, self._prefix_rows, self._stream = causal, keys_values, prefix_rows, None
            try:
                return stock(*args, **arguments)
            finally:
                self._causal, self._keys_values, self._prefix_rows, self._stream = None, None, 0, None

        # The first-use check has seen the later rows only beside their prefix, so those must be of the same kind.
        key = (weights(), context.policy, prompt.later_rows <= FEW_ROWS, *(block.layout for block in self._blocks))
        if any(has_foreign_functions(linear.layer) for block in self._blocks for linear in block.linears):
            return run(kwargs, prompt.prefix_rows, None)
        if prefix.holds(key, prompt):
            context.report.count(SHARED, calls=prompt.prefix_rows)
            return prefix.read(partial(run, prompt.after_prefix, 0))
        layout = (len(self._blocks), prompt.prefix_rows, 2 * heads.keys, heads.width), context.policy.dtype
        return prefix.fill(key, prompt, layout, partial(run, kwargs, prompt.prefix_rows))

    def _read(
        self,
        x: Tensor,
        attention_mask: Tensor | None,
        freqs_cis: Sequence[Tensor] | Tensor,
        optimized_attention: object = None,
        past_key_value: object = None,
    ) -> Call:
        if past_key_value is not None:
            raise TowerRefusedError(self.spec, OTHER_INPUT)
        return Call(x, freqs_cis, attention_mask)

    def _attention(self, block: Block[Layers], pattern: Tensor | None) -> Attention:
        if self._causal is None:
            return super()._attention(block, pattern)
        cache = None if self._keys_values is None else self._keys_values[block.number]
        if cache is None or self._prefix_rows:
            return partial(self._causal.with_prefix, cache)
        return partial(self._causal.after_prefix, cache)

    def _attention_under(self, pattern: Tensor | None) -> Attention:
        return Masked(pattern, self._buffers.qkv.dtype)

    def _check(
        self, kind: Hashable, block: Block[Layers], run: Callable[[], None], stock: Callable[[], Any]
    ) -> Refusal | None:
        """Stock's block cannot read our cache. The pass that filled it was checked, later rows and all."""
        reads_cache = self._causal is not None and not self._prefix_rows
        return None if reads_cache else super()._check(kind, block, run, stock)

    def _result(self, x: Tensor) -> object:
        return x, None
