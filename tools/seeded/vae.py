"""Seeded VAEs: Wan 2.1's, which the 20B models use, and Qwen-Image 2.1's.

The layer names come from ComfyUI, so `start_host` comes first. The stock loader accepts any `width`.
"""

from pathlib import Path

import torch
from torch import Tensor

from ..recipe21 import CHANNELS
from .weights import normal
from .writer import drawing_device, write_tensors

FULL_WIDTH = 96
ALPHA = 3
OUTLIER, OUTLIER_STEP = 24.0, 29  # how much larger than the rest some channels are, and how far apart


def write_vae_file(path: Path, width: int = FULL_WIDTH, seed: int = 0) -> Path:
    return write_tensors(path, vae_weights(width, seed))


def write_vae_file21(path: Path, width: int = FULL_WIDTH, seed: int = 0) -> Path:
    """For RGBA pictures, which come out opaque."""
    weights = vae_weights21(width, seed)
    weights["decoder.head.2.weight"][ALPHA] = 0
    weights["decoder.head.2.bias"][ALPHA] = 1
    return write_tensors(path, weights)


def vae_weights(width: int = FULL_WIDTH, seed: int = 0, channels: int = 3) -> dict[str, Tensor]:
    """Layered's has four `channels`."""
    from comfy.ldm.wan.vae import WanVAE

    with torch.device("meta"):
        layout = WanVAE(
            dim=width,
            z_dim=16,
            temperal_downsample=[False, True, True],
            image_channels=channels,
            conv_out_channels=channels,
        ).state_dict()
    return {name: _seeded(name, empty.shape, seed, "cpu") for name, empty in layout.items()}


def vae_weights21(width: int = FULL_WIDTH, seed: int = 0) -> dict[str, Tensor]:
    """It needs a ComfyUI that has 2.1."""
    from comfy.ldm.wan.vae2_2 import WanVAE

    with torch.device("meta"):
        layout = WanVAE(
            dim=width,
            dec_dim=width * 3 // 2,
            z_dim=CHANNELS,
            dim_mult=[1, 2, 4, 8, 8],
            temperal_downsample=[False, True, True, True],
            image_channels=4,
            patch_size=1,
            temporal_kernel=1,
        ).state_dict()
    return {name: _seeded(name, empty.shape, seed, drawing_device()).cpu() for name, empty in layout.items()}


def with_wide_range(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Adds what trained networks have and plain noise lacks.

    That is large and uneven gains, biases that matter, and a residual stream that reaches the hundreds in a few
    channels, which the norms then turn down.
    """
    return {name: _widened(name, weight) for name, weight in weights.items()}


def _widened(name: str, weight: Tensor) -> Tensor:
    factor = torch.ones(len(weight))
    if name.endswith("gamma"):
        factor = (0.4 * normal(name, factor.shape, 0)).exp()
        if "residual.3" not in name:  # the others read the residual stream
            factor *= 3
            factor[::OUTLIER_STEP] /= OUTLIER
    elif "residual.6" in name:
        factor *= 4
        factor[::OUTLIER_STEP] *= OUTLIER
    if name.endswith("bias"):
        factor *= 10
    return weight * factor.view(-1, *[1] * (weight.ndim - 1)).to(weight.dtype)


def _seeded(name: str, shape: torch.Size, seed: int, device: str) -> Tensor:
    if name.endswith("gamma"):
        return torch.ones(shape, dtype=torch.bfloat16)
    spread: float = 0.02 if name.endswith("bias") else shape[1:].numel() ** -0.5
    return (spread * normal(name, shape, seed, device)).bfloat16()
