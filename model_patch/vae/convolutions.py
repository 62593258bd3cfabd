"""2-D convolutions on one picture, laid out as (height, width, channels), and their weights."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...kernels.operation import round_up
from ..host.layers import fetch
from ..host.types import Layer

CHANNEL_STEP = 8  # cuDNN's tensor-core kernels read 16 bytes at a time
FEWEST_OUTPUTS = 32  # for 8, cuDNN leaves the tensor cores in 2.1's last layer, which then takes a ninth of a decoding


class Filters(NamedTuple):
    """A copy of a layer's weights, since ComfyUI may reuse their memory for the next layer's."""

    weight: Tensor  # (outputs, height, width, inputs)
    bias: Tensor


def filters_of(layer: Layer, like: Tensor) -> Filters:
    """A causal 3-D convolution sees only zeros before a single frame, so its last slice in time is all of it."""
    with fetch(layer, like) as fetched:
        assert fetched.bias is not None
        weight = fetched.data[:, :, -1] if fetched.data.ndim == 5 else fetched.data
        return Filters(weight.permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format), fetched.bias.clone())


def phase_filters_of(layer: Layer, like: Tensor) -> Filters:
    """For a 3x3 convolution that follows a 2x nearest upsampling.

    Its nine taps fall on only 2x2 pixels of the small picture. So each of the four positions in an upsampled pixel
    has a 2x2 filter, which is the sum of those taps.
    """
    weight, bias = filters_of(layer, like)
    by_row = _merge_taps(weight.float(), -3)
    by_column = _merge_taps(by_row, -2).to(weight.dtype)  # (column phase, row phase, outputs, 2, 2, inputs)
    return Filters(by_column.transpose(0, 1).flatten(0, 2), bias)


def _merge_taps(weight: Tensor, dim: int) -> Tensor:
    before, middle, after = weight.split(1, dim)
    return torch.stack([torch.cat([before, middle + after], dim), torch.cat([before + middle, after], dim)])


def convolve(x: Tensor, weight: Tensor, padding: int = 1, stride: int = 1) -> Tensor:
    """Without the bias, which the next kernel adds for nothing."""
    outputs, inputs = weight.shape[0], weight.shape[-1]
    more_outputs = max(round_up(outputs, CHANNEL_STEP), FEWEST_OUTPUTS) - outputs
    more_inputs = round_up(inputs, CHANNEL_STEP) - inputs
    if more_outputs or more_inputs:
        weight = functional.pad(weight, (0, more_inputs, 0, 0, 0, 0, 0, more_outputs))
        x = functional.pad(x, (0, more_inputs)) if more_inputs else x
    x, weight = x.contiguous()[None].permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2)
    if (
        x.is_cuda and torch.backends.cudnn.enabled
    ):  # `conv2d` would let `--fast autotune` choose the algorithm by timing
        y = torch.cudnn_convolution(
            x, weight, (padding,) * 2, (stride,) * 2, (1, 1), 1, benchmark=False, deterministic=True, allow_tf32=False
        )
    else:
        y = functional.conv2d(x, weight, None, stride, padding)
    return y[0, :outputs].permute(1, 2, 0).contiguous()


def convolve_upsampled(x: Tensor, phase_weight: Tensor) -> Tensor:
    """The result as a view, of shape (height, 2, width, 2, channels). The upsampled input never exists."""
    height, width, channels = *x.shape[:2], len(phase_weight) // 4
    phases = convolve(x, phase_weight)  # one row and column larger: a second phase lies one pixel further on
    row, pixel, _ = phases.stride()
    return phases.as_strided((height, 2, width, 2, channels), (row, row + 2 * channels, pixel, pixel + channels, 1))
