"""Runs linear layers into buffers, each by the means that the plan chose for it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.backend import Refusal
from ...kernels.dispatch import Dispatcher
from ...kernels.formats import FP8_TYPES, Format, Quantized, Weight, rotate
from ...kernels.gemm_8bit import gemm_8bit
from ...kernels.qk_norm_rope import HeadNorms
from ...kernels.quantize import quantize
from ...kernels.text_linear import text_linear, text_qkv
from ...kernels.upcast import upcast
from ..graphs.arena import Arena
from ..graphs.store import STREAMED
from ..host.layers import Layer, is_quantized, leased, storage, stored_dtype
from ..host.modules import is_plain
from ..host.residency import Pinned, is_streamed


class Linear(NamedTuple):
    module: Layer  # the model's own layer, or its 8-bit copy
    format: Format | None = None  # what the input is quantised to
    short: bool = False  # takes the kernel for few rows
    opaque: Refusal | None = None  # why the module is called as it is
    shortfall: Refusal | None = None  # why it stays in 16 bits, though the mode asks for 8
    coarse: bool = False  # 8-bit rounding may set its result apart from stock's
    unrounded: bool = False  # while it streams, its LoRA is added in 16 bits and not rounded into 8

    @property
    def kind(self) -> tuple[object, ...]:
        return type(self.module).__qualname__, self.format, self.short, self.opaque, self.shortfall, self.coarse


class Products:
    def __init__(self, ops: Dispatcher, arena: Arena, stock_arithmetic: bool) -> None:
        self._ops, self._arena, self._stock_arithmetic = ops, arena, stock_arithmetic

    def input_for(self, layers: Sequence[Linear], like: Tensor, name: str) -> Tensor | Quantized:
        """A buffer for what `layers` read: in 8 bits if they all want the same, so that its producer quantises."""
        format = layers[0].format
        if format is None or any(layer.format is not format for layer in layers):
            return self._arena.take(name, like.shape, like.dtype)
        return self._arena.take_quantized(name, like.shape, format)

    def apply(self, layer: Linear, x: Tensor | Quantized, out: Tensor, gelu: bool = False) -> None:
        if layer.shortfall:
            self._ops.count("gemm_8bit", layer.shortfall)
        if layer.opaque:
            assert isinstance(x, Tensor)
            if not is_plain(layer.module, ("",)):  # a hook may keep its input. The strides choose cuBLAS's call.
                x = x.new_empty_strided(x.shape, x.stride()).copy_(x)
            _deliver(layer.module(x), out, gelu)
            return
        unrounded = self._stock_arithmetic or (layer.unrounded and is_streamed(layer.module, out.device))
        with leased(layer.module, out, requantize=not unrounded) as weight:
            if format := _format_for(layer, weight):
                tokens = self._quantized(x, format)
                if layer.short:
                    self._ops.run(text_linear, tokens, [weight], [out], gelu)
                else:
                    self._ops.run(gemm_8bit, tokens, weight, out, gelu)
                return
            if isinstance(x, Quantized):  # ComfyUI offloaded the layer during the run, and now patches it in 16 bits
                x = (rotate(x.widened()) if x.format is Format.ROTATED_INT8 else x.widened()).to(out.dtype)
            if not (layer.short and self._ops.attempt(text_linear, x, [weight], [out], gelu)):
                self._ops.references += layer.short  # cuBLAS stands in, and must stay off a graph's branch
                self._dense(x, self._widened(layer.module, weight, out.dtype), out, gelu)

    @contextmanager
    def head_norms(self, q_norm: Layer, k_norm: Layer, like: Tensor) -> Iterator[HeadNorms]:
        with leased(q_norm, like) as q, leased(k_norm, like) as k:
            yield HeadNorms(self._steady(q_norm, q.data, "q norm"), self._steady(k_norm, k.data, "k norm"), q_norm.eps)

    def apply_text_qkv(self, layers: Sequence[Linear], x: Tensor | Quantized, outs: Sequence[Tensor]) -> None:
        if not self._fused(layers, x, outs):
            for layer, out in zip(layers, outs, strict=True):
                self.apply(layer, x, out)

    def _fused(self, layers: Sequence[Linear], x: Tensor | Quantized, outs: Sequence[Tensor]) -> bool:
        if "text_qkv" in self._ops.off:
            return False
        refusal = self._ops.broken.get("text_qkv") or next((layer.opaque for layer in layers if layer.opaque), None)
        if refusal is None and len({layer.format for layer in layers}) > 1:
            refusal = Refusal("the text Q, K and V layers differ in format")
        if refusal is None:
            with Pinned([layer.module for layer in layers], outs[0].device) as pinned, ExitStack() as leases:
                if pinned.addresses is not None:
                    weights = [leases.enter_context(leased(layer.module, outs[0], True)) for layer in layers]
                    return self._ops.attempt(text_qkv, x, weights, outs)
            if not pinned.streamed:  # They load now, one at a time. Separate launches give the same bits.
                return False
        self._ops.count("text_qkv", refusal or STREAMED)
        return False

    def _quantized(self, x: Tensor | Quantized, format: Format) -> Quantized:
        if isinstance(x, Quantized):
            return x
        tokens = self._arena.take_quantized("quantized", x.shape, format)
        self._ops.run(quantize, x, tokens)
        return tokens

    def _steady(self, norm: Layer, weight: Tensor, name: str) -> Tensor:
        """A weight that ComfyUI has to cast is a new tensor at each call, which Triton cannot take in a capture."""
        if weight.dtype == stored_dtype(norm, "weight"):
            return weight
        self._ops.references += 1
        return self._arena.take(name, weight.shape, weight.dtype).copy_(weight)

    def _widened(self, layer: Layer, weight: Weight, dtype: torch.dtype) -> Weight:
        """The call that loads a LoRA gets 16 bits. It takes the buffers all the same, as the next may be a capture."""
        data, bias, _ = weight
        if stored_dtype(layer, "weight") in FP8_TYPES or is_quantized(layer._parameters["weight"]):
            wide = self._arena.take("weight", data.shape, dtype)
            if data.dtype in FP8_TYPES:
                self._ops.run(upcast, weight, data := wide)
        if bias is not None and stored_dtype(layer, "bias") != dtype:
            bias = self._arena.take("bias", bias.shape, dtype).copy_(bias)
        return Weight(data, bias)

    def _dense(self, x: Tensor, weight: Weight, out: Tensor, gelu: bool) -> None:
        if self._stock_arithmetic:
            self._as_stock(x, weight, out, gelu)
        elif gelu and weight.bias is not None and out.is_cuda:  # only cuBLASLt's GELU is the tanh form
            torch._addmm_activation(weight.bias, x.flatten(0, 1), weight.data.T, use_gelu=True, out=out.flatten(0, 1))
            self._ops.count("fused_gelu")
        else:
            whole = x.is_contiguous() and out.is_contiguous()
            for rows, result in [(x.flatten(0, 1), out.flatten(0, 1))] if whole else zip(x, out, strict=True):
                _multiply(rows, weight, result)
            _deliver(out, out, gelu)

    def _as_stock(self, x: Tensor, weight: Weight, out: Tensor, gelu: bool) -> None:
        """The very cuBLAS call that `F.linear` makes, since another shape may add up in another order."""
        if x.is_contiguous():
            product = out if out.is_contiguous() else self._arena.take("product", out.shape, out.dtype)
            _multiply(x.flatten(0, 1), weight, product.flatten(0, 1))
        else:
            self._ops.references += 1
            product = torch.nn.functional.linear(x, weight.data, weight.bias)
        _deliver(product, out, gelu)


def _format_for(layer: Linear, weight: Weight) -> Format | None:
    """What the input is quantised to. ComfyUI may have loaded or offloaded the layer since it was planned."""
    if layer.format is None and weight.data.dtype == torch.int8 and (stored := storage(layer.module)):
        return stored.stock_format
    return layer.format if layer.format and layer.format.dtype == weight.data.dtype else None


def _multiply(rows: Tensor, weight: Weight, out: Tensor) -> None:
    if weight.bias is None:
        torch.mm(rows, weight.data.T, out=out)
    else:
        torch.addmm(weight.bias, rows, weight.data.T, out=out)


def _deliver(product: Tensor, out: Tensor, gelu: bool) -> None:
    if gelu:
        torch.ops.aten.gelu.out(product, approximate="tanh", out=out)
    elif product is not out:
        out.copy_(product)
