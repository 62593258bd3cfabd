"""An encoder's int8 weights. Stock widens them to fp32 at each call, and no input is ever quantised."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.formats import Weight, hadamard
from ...kernels.operation import eager
from ..host.layers import INT8_LAYOUT, describe
from ..host.types import Layer
from ..linear.formats.comfy_layer import ComfyLayer, multiply_in_16_bits
from ..linear.formats.protocol import Choice, LayerUse
from ..linear.matmul import Matmuls, Product


@dataclass(frozen=True)
class WeightOnlyInt8(ComfyLayer):
    rotation: int | None  # the columns in each Hadamard-rotated group
    dtype = torch.int8
    stock_is_dense = False
    supports_encoder = True

    @classmethod
    def recognise(cls, layer: Layer, dynamic: bool) -> "WeightOnlyInt8 | None":
        stored = describe(layer, dynamic)
        return cls(stored.rotation) if stored and stored.layout == INT8_LAYOUT and stored.full_precision else None

    def choose(self, use: LayerUse) -> Choice:
        return Choice()

    def multiply(self, matmuls: Matmuls, product: Product, layer: Layer, weight: Weight) -> None:
        """The rotation is its own inverse, so turning the input does what turning the larger weight back would.

        A weight that ComfyUI has just patched comes in 16 bits, and unrotated.
        """
        if self.rotation:
            assert isinstance(product.x, Tensor)
            rotated = matmuls.arena.take("rotated", product.x.shape, product.x.dtype)
            if weight.data.dtype == torch.int8:
                matmuls.ops.call(_rotate, product.x, hadamard(self.rotation, rotated.device, rotated.dtype), rotated)
                product = product._replace(x=rotated)
        multiply_in_16_bits(matmuls, product, layer, matmuls.widened(product, weight))


@eager(allocates=False, calls_cublas=True)
def _rotate(x: Tensor, rotation: Tensor, out: Tensor) -> None:
    torch.mm(x.view(-1, len(rotation)), rotation, out=out.view(-1, len(rotation)))
