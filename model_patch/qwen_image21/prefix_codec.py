"""One block's keys and values as bytes, in the precision that ComfyUI's Qwen Image 2.1 Cache node asks for."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.formats import hadamard, rotate
from ...kernels.quantize import SCALE_FLOOR

LEVELS = {"int8": 127, "int4": 7}
ROTATED = 64  # values at a time before quantising, as in ComfyUI; an outlier would round the others to zero


class PrefixCodec(NamedTuple):
    """Quantised values follow their scales, of which each head of each row has one."""

    shape: tuple[int, ...]  # [K or V, B, P, heads, head width]
    dtype: torch.dtype
    precision: str

    @property
    def size(self) -> int:
        values = math.prod(self.shape)
        if self.precision not in LEVELS:
            return values * self.dtype.itemsize
        return self._scale_bytes + (values // 2 if self.precision == "int4" else values)

    @property
    def _scale_bytes(self) -> int:
        return math.prod(self.shape[:-1]) * torch.float32.itemsize

    def encode(self, keys_values: Tensor, out: Tensor) -> None:
        """Takes [2, B, P, D]."""
        if self.precision not in LEVELS:
            out.view(self.dtype).view_as(keys_values).copy_(keys_values)
            return
        values, (scale, data) = rotate(keys_values, ROTATED).view(self.shape), self._parts(out)
        scale.copy_((values.abs().amax(-1, keepdim=True) / LEVELS[self.precision]).clamp_min(SCALE_FLOOR))
        values = values.div_(scale).round_().to(torch.int8)
        data.copy_((values[..., 0::2] << 4) | (values[..., 1::2] & 15) if self.precision == "int4" else values)

    def decode(self, stored: Tensor) -> Tensor:
        if self.precision not in LEVELS:
            return stored.view(self.dtype).view(self.shape).flatten(-2)
        scale, values = self._parts(stored)
        if self.precision == "int4":
            values = torch.stack([values >> 4, values << 4 >> 4], -1)
        levels = values.to(self.dtype).view(-1, ROTATED) @ hadamard(ROTATED, stored.device, self.dtype)
        return levels.view(self.shape).mul_(scale).flatten(-2)

    def _parts(self, stored: Tensor) -> tuple[Tensor, Tensor]:
        scale, data = stored.tensor_split([self._scale_bytes])
        return scale.view(torch.float32).view(*self.shape[:-1], 1), data.view(torch.int8).view(*self.shape[:-1], -1)
