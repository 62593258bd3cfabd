"""What the formats of ComfyUI's own layers share."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor

from ....kernels.formats import Weight
from ...host import layers, modules
from ...host.types import Layer
from ..matmul import Matmuls, Product


class ComfyLayer:
    dtype: torch.dtype
    is_packed = False

    def size(self, layer: Layer) -> int:
        return layer.in_features * layer.out_features * self.dtype.itemsize

    def is_plain(self, layer: Layer) -> bool:
        return modules.is_plain(layer)

    def tensors(self, layer: Layer) -> list[Tensor]:
        return layers.own_tensors(layer)

    def fetch(self, layer: Layer, like: Tensor, requantize: bool) -> AbstractContextManager[Weight]:
        return layers.fetch(layer, like, requantize)

    def for_joint_launch(self, matmuls: Matmuls, weight: Weight, like: Tensor, slot: int) -> Weight:
        return weight


def multiply_in_16_bits(matmuls: Matmuls, product: Product, layer: Layer, weight: Weight) -> None:
    """cuBLAS needs the bias in the input's type, and plain fp8 files store it in fp8.

    The buffer is taken even when this call's bias came widened, since the next call may be a capture.
    """
    dtype = product.out.dtype
    if not product.few_rows and weight.bias is not None and layers.stored_dtype(layer, "bias") != dtype:
        weight = weight._replace(bias=matmuls.arena.take("bias", weight.bias.shape, dtype).copy_(weight.bias))
    matmuls.in_16_bits(product, weight)
