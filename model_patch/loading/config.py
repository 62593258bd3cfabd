"""Honour the config.json of a Diffusers transformer folder."""

from pathlib import Path
from typing import Any

import torch

from . import layout as loading_layout
from .files import CheckpointError, Weights, read_json

_EDIT_2511_MARKER = "__index_timestep_zero__"
_LAYERED_EMBEDDING = "time_text_embed.addition_t_embedding.weight"

# ComfyUI builds the 20B family with these values whatever the file says.
_FIXED = {
    "patch_size": 2,
    "out_channels": 16,
    "num_attention_heads": loading_layout.HEADS,
    "attention_head_dim": loading_layout.HEAD_DIM,
    "joint_attention_dim": loading_layout.CONTEXT_DIM,
    "axes_dims_rope": [16, 56, 56],
}


def find(file: Path, sharded: bool) -> Path | None:
    """The config.json beside Diffusers weights. One that lies among unrelated single files describes none of them."""
    in_diffusers_form = sharded or file.name.startswith("diffusion_pytorch_model") or file.parent.name == "transformer"
    config = file.with_name("config.json")
    return config if in_diffusers_form and config.is_file() else None


def apply(file: Path, weights: Weights) -> str | None:
    """Check the config against the weights, and mark Edit-2511 in them as ComfyUI's own files do.

    Returns the default reference method that the config calls for, if it calls for one.
    """
    config = read_json(file)
    _check_values(file, config, {"num_layers": loading_layout.block_count(weights)}, "the weights have")
    if loading_layout.is_qwen_image21(weights):
        return None
    _check_values(file, config, _FIXED, "ComfyUI runs Qwen-Image only with")
    _check_values(file, config, {"use_additional_t_cond": _LAYERED_EMBEDDING in weights}, "the weights call for")
    if not config.get("zero_cond_t"):
        return "negative_index" if config.get("use_layer3d_rope") else None
    if config.get("use_layer3d_rope"):
        raise CheckpointError(file, "ComfyUI cannot run zero_cond_t (Edit-2511) with use_layer3d_rope (Layered).")
    weights.setdefault(_EDIT_2511_MARKER, torch.empty(0))
    return "index_timestep_zero"


def _check_values(file: Path, config: dict[str, Any], expected: dict[str, Any], authority: str) -> None:
    for key, value in expected.items():
        if config.get(key) not in (None, value):
            raise CheckpointError(file, f"it sets {key} to {config[key]}, but {authority} {value}.")
