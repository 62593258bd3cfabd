"""Weights in fp8, plain or with a scale. Where int8 is the faster product, each is unpacked to that just before."""

from dataclasses import dataclass

import torch

from ....kernels.backend import fp8_dot
from ....kernels.formats import FP8_TYPES, ROTATION_GROUP, Format, Weight
from ....kernels.gguf_types import plain_packing
from ....kernels.unpack_rotated import unpack_fp8
from ...host.layers import Operations, describe
from ...host.types import Layer
from ..matmul import Matmuls, Product
from .comfy_layer import ComfyLayer, multiply_in_16_bits
from .protocol import Choice, LayerUse, Role

E4M3 = torch.float8_e4m3fn
LAYOUTS = ("TensorCoreFP8Layout", "TensorCoreFP8E4M3Layout", "TensorCoreFP8E5M2Layout")


@dataclass(frozen=True)
class Fp8(ComfyLayer):
    dtype: torch.dtype = E4M3
    scaled: bool = False
    stock_input: Format | None = None
    protected: bool = False  # the file keeps this layer out of 8-bit arithmetic
    rotatable: bool = True
    supports_encoder = True

    @classmethod
    def recognise(cls, layer: Layer, dynamic: bool) -> "Fp8 | None":
        stored = describe(layer, dynamic)
        if stored is None or stored.dtype not in FP8_TYPES:
            return None
        rotatable = layer.in_features % ROTATION_GROUP == 0
        if stored.layout is None:  # stock goes by the file's type here, even when it holds the weight in another
            fp8_input = stored.operations is Operations.FP8 and stored.file_dtype == E4M3
            protected = stored.operations is Operations.MIXED
            return cls(stored.dtype, False, Format.FP8 if fp8_input else None, protected, rotatable)
        if stored.layout not in LAYOUTS:
            return None
        fp8_input = stored.dtype == E4M3 and not stored.full_precision
        return cls(stored.dtype, True, Format.FP8 if fp8_input else None, stored.file_asks_full_precision, rotatable)

    @property
    def stock_is_dense(self) -> bool:
        return not self.scaled and self.stock_input is None

    @property
    def stock_quantizes_input(self) -> bool:
        return self.stock_input is not None

    def streams_patch_in_16_bits(self, mode: str) -> bool:
        return mode == "8bit" or not self.stock_quantizes_input

    def choose(self, use: LayerUse) -> Choice:
        unpacked = Choice(Format.ROTATED_INT8 if self.rotatable else None)
        if use.mode == "fast":
            if not (self.stock_input and use.role.many_rows and use.card.fp8):
                return Choice()
            return Choice(Format.FP8) if fp8_dot(use.card) else unpacked  # whose inputs are finer than stock's fp8
        if use.patched and use.role is not Role.MODULATION:
            # Rounding a LoRA back into fp8 buries it in noise. Rotated int8 has steps three times as fine.
            return Choice(Format.ROTATED_INT8, copy=True)
        if not use.wants_8_bits or self.protected:
            return Choice()
        if use.card.kind.product == "int8":
            return unpacked
        return Choice(Format.FP8) if self.dtype == E4M3 else Choice(Format.ROTATED_INT8, copy=True)

    def multiply(self, matmuls: Matmuls, product: Product, layer: Layer, weight: Weight) -> None:
        if product.input_format is Format.ROTATED_INT8:  # even a weight that came in 16 bits, as its LoRA is rotated
            stored, packing = weight.data.view(torch.uint8), plain_packing(weight.data.dtype)
            rows = matmuls.arena.take_quantized("weight", (1, *weight.data.shape), Format.ROTATED_INT8)
            matmuls.ops.run(unpack_fp8, stored, packing, rows, weight.scale)
            matmuls.in_8_bits(product, weight._replace(data=rows.data[0], scale=rows.scale[0]), rows.format)
        elif product.input_format is Format.FP8 and weight.data.dtype == E4M3:
            matmuls.in_8_bits(product, weight, Format.FP8)
        else:
            multiply_in_16_bits(matmuls, product, layer, matmuls.widened(product, weight))
