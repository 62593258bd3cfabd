"""What a weight format has to supply."""

from contextlib import AbstractContextManager
from enum import Enum
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ....kernels.backend import Card
from ....kernels.formats import Format, Weight
from ...host.types import Layer
from ..matmul import Matmuls, Product


class Role(Enum):
    """What a layer does in its block, as far as that bears on its arithmetic."""

    IMAGE = "image"  # many rows, so bound by arithmetic
    FRAGILE = "fragile"  # many rows, but the picture suffers when it is quantised
    TEXT = "text"  # few rows, so bound by reading the weight
    TEXT_QKV = "text qkv"  # likewise, and three of them can share a launch
    MODULATION = "modulation"  # a row for each timestep, so needed only for a new one

    @property
    def many_rows(self) -> bool:
        return self in (Role.IMAGE, Role.FRAGILE)

    def wants_8_bits(self, mode: str) -> bool:
        return mode == "8bit" and self is Role.IMAGE


class Use(NamedTuple):
    """How a layer is used in mode `fast` or `8bit`, on a card that runs our kernels."""

    mode: str
    role: Role
    patched: bool  # ComfyUI adds a LoRA or another patch to its weights
    card: Card

    @property
    def wants_8_bits(self) -> bool:
        return self.role.wants_8_bits(self.mode)


class Choice(NamedTuple):
    input_format: Format | None = None  # None keeps the input in 16 bits
    copy: bool = False  # whether that takes a converted copy of the weight


class WeightFormat(Protocol):
    """One way to store a linear layer. An instance describes a layer, and equal instances launch the same kernels."""

    @classmethod
    def recognise(cls, layer: Layer, dynamic: bool) -> "WeightFormat | None":
        """`dynamic` says that dynamic VRAM will load the layer, which it does not show until then."""

    @property
    def dtype(self) -> torch.dtype:
        """Of the values on the card."""

    @property
    def stock_input(self) -> Format | None:
        """What stock quantises the layer's input to."""

    @property
    def stock_is_dense(self) -> bool:
        """Whether stock only casts the weight and calls `F.linear`, which we can do to the bit."""

    @property
    def is_packed(self) -> bool:
        """Whether another pack's loader holds it as bytes, which are unpacked to the model's type and never patched."""

    def size(self, layer: Layer) -> int:
        """Of the weight on the card, in bytes."""

    def is_plain(self, layer: Layer) -> bool:
        """Whether calling the layer would do what we do in its place, and no more."""

    def choose(self, use: Use) -> Choice: ...

    def tensors(self, layer: Layer) -> list[Tensor]:
        """Those whose addresses a graph would hold."""

    def fetch(self, layer: Layer, like: Tensor, requantize: bool) -> AbstractContextManager[Weight]:
        """The patched weights on `like`'s device, unless packed. `requantize` rounds a LoRA into an 8-bit weight."""

    def for_joint_launch(self, matmuls: Matmuls, weight: Weight, like: Tensor, slot: int) -> Weight:
        """What `fetch` gave, as the kernel for few rows reads it. Layers that share a launch have a `slot` each."""

    def multiply(self, matmuls: Matmuls, product: Product, layer: Layer, weight: Weight) -> None:
        """`weight` is what `fetch` gave, and any LoRA beside it. A layer that ComfyUI has to patch comes in 16 bits."""
