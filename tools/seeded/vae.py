"""Seeded VAEs: Wan 2.1's, which the 20B models use, and Qwen-Image 2.1's."""

from pathlib import Path

import torch

from ..recipe21 import CHANNELS
from .weights import normal
from .writer import drawing_device, write_tensors

FULL_WIDTH = 96
ALPHA = 3


def write_vae_file(path: Path, width: int = FULL_WIDTH, seed: int = 0) -> Path:
    """The stock loader accepts any `width`. The layer names come from ComfyUI, so `start_host` comes first."""
    from comfy.ldm.wan.vae import WanVAE

    with torch.device("meta"):
        layout = WanVAE(dim=width, z_dim=16, temperal_downsample=[False, True, True]).state_dict()
    return write_tensors(path, {name: _seeded(name, empty.shape, seed, "cpu") for name, empty in layout.items()})


def write_vae_file21(path: Path, width: int = FULL_WIDTH, seed: int = 0) -> Path:
    """For RGBA pictures, which come out opaque. It needs a started ComfyUI that has 2.1."""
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
    weights = {name: _seeded(name, empty.shape, seed, drawing_device()) for name, empty in layout.items()}
    weights["decoder.head.2.weight"][ALPHA] = 0
    weights["decoder.head.2.bias"][ALPHA] = 1
    return write_tensors(path, weights)


def _seeded(name: str, shape: torch.Size, seed: int, device: str) -> torch.Tensor:
    if name.endswith("gamma"):
        return torch.ones(shape, dtype=torch.bfloat16)
    spread: float = 0.02 if name.endswith("bias") else shape[1:].numel() ** -0.5
    return (spread * normal(name, shape, seed, device)).bfloat16()
