"""Weights in fp8, plain or with a scale."""

from dataclasses import dataclass

import torch

from ....kernels.formats import FP8_TYPES, Format, Weight
from ...host.layers import Operations, describe
from ...host.types import Layer
from ..matmul import Matmuls, Product
from .comfy_layer import ComfyLayer, multiply_in_16_bits
from .protocol import Choice, Role, Use

E4M3 = torch.float8_e4m3fn
LAYOUTS = ("TensorCoreFP8Layout", "TensorCoreFP8E4M3Layout", "TensorCoreFP8E5M2Layout")


@dataclass(frozen=True)
class Fp8(ComfyLayer):
    dtype: torch.dtype = E4M3
    scaled: bool = False
    stock_input: Format | None = None
    protected: bool = False  # the file keeps this layer out of 8-bit arithmetic

    @classmethod
    def recognise(cls, layer: Layer, dynamic: bool) -> "Fp8 | None":
        stored = describe(layer, dynamic)
        if stored is None or stored.dtype not in FP8_TYPES:
            return None
        if stored.layout is None:  # stock goes by the file's type here, even when it holds the weight in another
            fp8_input = stored.operations is Operations.FP8 and stored.file_dtype == E4M3
            return cls(stored.dtype, False, Format.FP8 if fp8_input else None, stored.operations is Operations.MIXED)
        if stored.layout not in LAYOUTS:
            return None
        fp8_input = stored.dtype == E4M3 and not stored.full_precision
        return cls(stored.dtype, True, Format.FP8 if fp8_input else None, stored.file_asks_full_precision)

    @property
    def stock_is_dense(self) -> bool:
        return not self.scaled and self.stock_input is None

    def choose(self, use: Use) -> Choice:
        if use.mode == "fast":
            return Choice(self.stock_input if use.role.many_rows and use.card.fp8 else None)
        if use.patched and use.role is not Role.MODULATION:
            # Rounding a LoRA back into fp8 buries it in noise. Rotated int8 has steps three times as fine.
            return Choice(Format.ROTATED_INT8, copy=True)
        if not use.wants_8_bits or self.protected:
            return Choice()
        return Choice(Format.FP8) if use.card.fp8 and self.dtype == E4M3 else Choice(Format.ROTATED_INT8, copy=True)

    def multiply(self, matmuls: Matmuls, product: Product, layer: Layer, weight: Weight) -> None:
        if product.input_format is Format.FP8 and weight.data.dtype == E4M3:
            matmuls.in_8_bits(product, weight, Format.FP8)
        else:
            multiply_in_16_bits(matmuls, product, layer, matmuls.widened(product, weight))
