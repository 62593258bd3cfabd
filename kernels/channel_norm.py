"""All that the VAE does between two convolutions: bias, residual, RMS norm over each pixel's channels, and SiLU."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .backend import Refusal, jit, launch, tl
from .operation import Operation, ceil_div, half_refusal

EPS = 1e-12  # the least length of a pixel's vector, as in `torch.nn.functional.normalize`
NARROWEST_TILE, TILE_VALUES = 128, 2048


class ChannelNorm(NamedTuple):
    gain: Tensor
    scale: float
    silu: bool


def reference(x: Tensor, bias: Tensor | None, residual: Tensor | None, norm: ChannelNorm | None, out: Tensor) -> None:
    """`bias` and `residual` are added to `x` in place. Then `out`, which may be `x`, gets the norm of the sum."""
    total = x.float()
    for term in (bias, residual):
        if term is not None:
            x.copy_(total := total + term)
    if norm is not None:
        normed = torch.nn.functional.normalize(total, dim=-1, eps=EPS) * norm.scale * norm.gain
        out.copy_(torch.nn.functional.silu(normed) if norm.silu else normed)


def refusal(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, norm: ChannelNorm | None, out: Tensor
) -> Refusal | None:
    others = bias, residual, norm.gain if norm else None, out
    if refused := half_refusal(x, *others):
        return refused
    whole = all(tensor is None or tensor.is_contiguous() for tensor in (x, *others))
    return None if whole else Refusal("an operand is not contiguous")


@jit("pixels", "biased", "adds", "keeps_sum", "norms", "activates")
def _channel_norm(
    x: tl.tensor, bias: tl.tensor, residual: tl.tensor, gain: tl.tensor, scale: tl.tensor, eps: tl.tensor,
    out: tl.tensor, pixels: tl.tensor, width: tl.tensor, biased: tl.tensor, adds: tl.tensor, keeps_sum: tl.tensor,
    norms: tl.tensor, activates: tl.tensor, PIXELS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    first, pixel, channel = tl.program_id(0).to(tl.int64) * PIXELS, tl.arange(0, PIXELS), tl.arange(0, WIDTH)
    place = first * width + (pixel[:, None] * width + channel[None, :])
    inside = (first + pixel < pixels)[:, None] & (channel < width)[None, :]
    total = tl.load(x + place, inside, 0.0).to(tl.float32)
    total += tl.load(residual + place, inside & (adds != 0), 0.0).to(tl.float32)
    total += tl.load(bias + channel[None, :], (channel[None, :] < width) & (biased != 0), 0.0).to(tl.float32)
    tl.store(x + place, total.to(x.dtype.element_ty), inside & (keeps_sum != 0))
    if norms != 0:
        factor = scale / tl.maximum(tl.sqrt(tl.sum(total * total, 1, keep_dims=True)), eps)
        normed = total * factor * tl.load(gain + channel[None, :], channel[None, :] < width, 0.0).to(tl.float32)
        if activates != 0:
            normed *= tl.sigmoid(normed)
        tl.store(out + place, normed.to(out.dtype.element_ty), inside)


def native(x: Tensor, bias: Tensor | None, residual: Tensor | None, norm: ChannelNorm | None, out: Tensor) -> None:
    """Options are run-time flags, so there is one kernel to compile for each power of two in width."""
    width = x.shape[-1]
    pixels, tile_width = x.numel() // width, max(1 << (width - 1).bit_length(), NARROWEST_TILE)
    tile_pixels = max(TILE_VALUES // tile_width, 1)
    gain, scale, silu = norm or (x, 1.0, False)
    keeps_sum = (bias is not None or residual is not None) and (norm is None or out is not x)
    flags = bias is not None, residual is not None, keeps_sum, norm is not None, silu
    launch(
        _channel_norm, (ceil_div(pixels, tile_pixels),), x, x if bias is None else bias,
        x if residual is None else residual, gain, float(scale), EPS, out, pixels, width, *map(int, flags),
        tile_pixels, tile_width, num_warps=4,
    )  # fmt: skip


channel_norm = Operation("channel_norm", reference, refusal, native)
