"""A seeded Wan 2.1 VAE, the kind that Qwen-Image uses."""

from pathlib import Path

import torch

from .weights import normal
from .writer import write_safetensors

FULL_WIDTH = 96


def write_vae_file(path: Path, width: int = FULL_WIDTH, seed: int = 0) -> Path:
    """The stock loader accepts any `width`. The layer names come from ComfyUI, so `start_host` comes first."""
    from comfy.ldm.wan.vae import WanVAE

    with torch.device("meta"):
        layout = WanVAE(dim=width, z_dim=16, temperal_downsample=[False, True, True]).state_dict()
    weights = {name: _seeded(name, empty.shape, seed).bfloat16() for name, empty in layout.items()}
    return write_safetensors(path, weights.items(), sum(tensor.nbytes for tensor in weights.values()), len(weights))


def _seeded(name: str, shape: torch.Size, seed: int) -> torch.Tensor:
    if name.endswith("gamma"):
        return torch.ones(shape)
    spread: float = 0.02 if name.endswith("bias") else shape[1:].numel() ** -0.5
    return spread * normal(name, shape, seed)
