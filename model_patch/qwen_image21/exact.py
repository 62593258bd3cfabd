"""Mode exact: ComfyUI keeps its loop, its cache and the fused kernels that round in their own way.

Our block does what can be done to the bit: the gated residuals, the int8 products, and the widening of fp8 weights.
"""

import functools
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.formats import Format, Quantized, Weight
from ...kernels.gemm_8bit import gemm_8bit
from ...kernels.residual_gate import Gated, residual_gate
from ..host import int8, modules
from ..host.prefetch import malloc_graph_paused
from ..host.sampling import must_propagate, stop_if_cancelled
from ..host.types import Options
from ..linear.decision import AS_STOCK, Decision
from ..linear.formats.int8 import Int8
from ..report.counters import BLOCK
from ..runtime.context import RunContext
from .block import FP16_LARGEST
from .layers import SingleBlock
from .replacements import OTHER_ARGUMENTS

Rows = tuple[Tensor, Tensor]  # a scale or gate for the prefix, and one for the target
MODULATED_NORM = "_modulated_norm"
PROBED = (1024, 4096)  # rows and outputs; another order of scaling changes about one value in 10**5


class ExactBlock:
    def __init__(self, context: RunContext, block: SingleBlock, option_kind: Hashable) -> None:
        """`option_kind` is the one that was checked."""
        self._context, self._block, self._option_kind = context, block, option_kind
        self._modulated_norm = modules.helper_of(context.network, MODULATED_NORM)
        self._quantized: tuple[Tensor, Quantized] | None = None  # Q, K and V have one input
        layers = block.layers
        self._fuses_swiglu = len(layers.mlp_in) == 1 and self._is_int8(layers.mlp_out, "swiglu")

    @property
    def forwards(self) -> Iterator[tuple[nn.Module, Callable[..., object]]]:
        yield self._block.module, self._forward
        for linear in self._block.linears:
            if self._is_int8(linear, None):
                yield linear.layer, partial(self._int8_product, linear)
            elif not linear.why_own_forward:
                yield linear.layer, partial(self._product, linear)

    def _forward(
        self,
        x: Tensor,
        mod: tuple[Rows, Rows, Rows, Rows, Tensor],
        pe: Tensor,
        attn_fn: object,
        prefix_len: int,
        transformer_options: Options | None = None,
    ) -> Tensor:
        """Has the signature of ComfyUI's block, and like it works in place."""
        stop_if_cancelled()
        block: Any = self._block.module
        if self._context.state.option_kinds.of(transformer_options or {}) != self._option_kind:
            self._context.report.count(BLOCK, OTHER_ARGUMENTS)
            out: Tensor = type(block).forward(block, x, mod, pe, attn_fn, prefix_len, transformer_options or {})
            return out
        attention_scale, attention_gate, mlp_scale, mlp_gate, zero = mod
        with malloc_graph_paused():
            normed = self._modulated_norm(block.img_norm1, x, attention_scale, prefix_len, zero)
            update = block.attn(normed, pe, attn_fn, prefix_len, transformer_options or {})
            self._add(x, update, attention_gate, prefix_len)
            normed = self._modulated_norm(block.img_norm2, x, mlp_scale, prefix_len, zero)
            self._add(x, self._mlp(block.img_mlp, normed), mlp_gate, prefix_len)
            self._quantized = None
        self._context.report.count(BLOCK)
        return x.clamp(-FP16_LARGEST, FP16_LARGEST) if x.dtype == torch.float16 else x

    def _mlp(self, mlp: nn.Module, x: Tensor) -> Tensor:
        """Stock's SwiGLU is part of the last layer's quantising, and so never calls that layer."""
        layers = self._block.layers
        if self._fuses_swiglu:
            return self._int8_product(layers.mlp_out, layers.mlp_in[0].layer(x), "swiglu")
        update: Tensor = mlp(x)
        return update

    def _add(self, x: Tensor, update: Tensor, gates: Rows, prefix_len: int) -> None:
        for rows, gate in zip((slice(prefix_len), slice(prefix_len, None)), gates, strict=True):
            if (part := x[:, rows]).numel():
                self._context.ops.run(residual_gate, part, Gated(update[:, rows], gate), part)

    def _product(self, linear: Decision, x: Tensor) -> Tensor:
        out = x.new_empty(*x.shape[:-1], linear.layer.out_features)
        self._context.linears.apply(linear, x, out)
        return out

    def _is_int8(self, linear: Decision, activation: str | None) -> bool:
        """Whether our int8 product can stand in for the layer's."""
        policy, layer = self._context.policy, linear.layer
        known = linear.format == Int8(Format.ROTATED_INT8) and linear.why_own_forward is AS_STOCK and layer.bias is None
        if not (known and policy.card and int8.multiplies_in_8_bits(layer)):
            return False
        return has_stocks_bits(self._context.device, policy.dtype, layer.in_features, activation)

    def _int8_product(self, linear: Decision, x: Tensor, activation: str | None = None) -> Tensor:
        assert linear.format is not None
        if self._quantized is None or self._quantized[0] is not x:
            self._quantized = x, int8.quantized_as_stock(x, activation)
        out = x.new_empty(*x.shape[:-1], linear.layer.out_features)
        with linear.format.fetch(linear.layer, out, True) as weight:
            if not self._context.ops.attempt(gemm_8bit, self._quantized[1], weight, out):
                return int8.stock_product(x, weight, activation)
        return out


@functools.cache
def has_stocks_bits(device: torch.device, dtype: torch.dtype, depth: int, activation: str | None) -> bool:
    """Integer sums are exact. The rest depends on which of its back ends this comfy-kitchen takes on this card."""
    generator, (rows, outputs) = torch.Generator(device).manual_seed(0), PROBED  # the user's random state stays
    noise = partial(torch.randn, generator=generator, device=device, dtype=dtype)
    try:
        x = noise(1, rows, 2 * depth if activation else depth)
        tokens, ours = int8.quantized_as_stock(x.clone(), activation), noise(1, rows, outputs)
        weight = Weight(noise(outputs, depth).mul_(25).to(torch.int8), None, noise(outputs, 1).float().exp_() / 4096)
        gemm_8bit.native(tokens, weight, ours)
        return torch.equal(ours, int8.stock_product(x, weight, activation))
    except Exception as error:  # a comfy-kitchen without that CUDA code raises errors of several kinds
        if must_propagate(error):
            raise
        return False
