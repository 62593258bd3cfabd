"""Honour the config.json of a Diffusers transformer folder, and no other that happens to lie beside the weights."""

import logging
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from . import header, layout
from .errors import CheckpointError
from .files import Weights, read_json

LOG = logging.getLogger(__name__)

UNKNOWN_METHOD = "unknown"

_EDIT_2511_NAME = re.compile(r"(?<!\d)2511(?!\d)")
_EDIT_2511_MARKER = "__index_timestep_zero__"
_LAYERED_EMBEDDING = "time_text_embed.addition_t_embedding.weight"

# What the shapes of the 20B family's weights imply.
_DIMENSIONS = {
    "patch_size": 2,
    "out_channels": 16,
    "num_attention_heads": layout.HEADS,
    "attention_head_dim": layout.HEAD_DIM,
    "joint_attention_dim": layout.CONTEXT_DIM,
}
# No weight shows these, and ComfyUI uses them whatever the config says.
_FIXED = {"axes_dims_rope": [16, 56, 56]}


def apply(parts: list[Path], weights: Weights) -> str | None:
    """Mark Edit-2511 in the weights as ComfyUI's own files do, and return the config's reference method.

    That is None where ComfyUI's own choice is right, and `UNKNOWN_METHOD` where its choice would be a guess.
    """
    file = parts[0].with_name("config.json")
    config = _own_config(file, parts, weights) if file.is_file() else {}
    if layout.is_qwen_image21(weights):
        return None
    _check_values(file, config, _FIXED, "ComfyUI runs Qwen-Image only with")
    if config.get("zero_cond_t") and config.get("use_layer3d_rope"):
        raise CheckpointError(file, "ComfyUI cannot run zero_cond_t (Edit-2511) with use_layer3d_rope (Layered).")
    if config.get("zero_cond_t"):
        weights.setdefault(_EDIT_2511_MARKER, torch.empty(0))
        method = "index_timestep_zero"
    elif config.get("use_layer3d_rope"):
        method = "negative_index"
    else:
        is_known = bool(config) or _EDIT_2511_MARKER in weights or _LAYERED_EMBEDDING in weights
        return UNKNOWN_METHOD if not is_known and _may_be_edit_2511(file, parts) else None
    LOG.info("Qwen Fast: %s sets the reference method to %s.", file, method)
    return method


def _own_config(file: Path, parts: list[Path], weights: Weights) -> dict[str, Any]:
    """Empty if the file describes other weights: a single file then loads as it does in stock.

    Stock cannot load shards, and only their config tells the variant, so there a stale or damaged one is an error.
    """
    if not _in_diffusers_form(parts):
        return _ignored(file, "it counts only for weights that are named diffusion_pytorch_model.")
    try:
        config = read_json(file)
        if "QwenImage" not in str(config.get("_class_name", "QwenImage")) or "architectures" in config:
            return _ignored(file, "it describes another kind of model.")
        implied: dict[str, Any] = {"num_layers": layout.block_count(weights)}
        if not layout.is_qwen_image21(weights):
            implied |= _DIMENSIONS | {"use_additional_t_cond": _LAYERED_EMBEDDING in weights}
        _check_values(file, config, implied, "the weights have")
    except CheckpointError as error:
        if len(parts) > 1:
            raise
        return _ignored(file, error.cause)
    return config


def _may_be_edit_2511(file: Path, parts: list[Path]) -> bool:
    """For weights without the marker. ComfyUI's own files of the earlier models lack it too, and rightly."""
    if len(parts) > 1 or _has_diffusers_name(parts) or _EDIT_2511_NAME.search(parts[0].name):
        return True
    with suppress(CheckpointError):  # The weights of a Diffusers folder may have been renamed.
        return bool(read_json(file).get("zero_cond_t")) and _has_own_folder(parts)
    return False


def _in_diffusers_form(parts: list[Path]) -> bool:
    return _has_diffusers_name(parts) or (len(parts) > 1 and _has_own_folder(parts))


def _has_diffusers_name(parts: list[Path]) -> bool:
    return parts[0].name.startswith("diffusion_pytorch_model")


def _has_own_folder(parts: list[Path]) -> bool:
    return {file for file in parts[0].parent.iterdir() if file.suffix.lower() in header.SUFFIXES} <= set(parts)


def _ignored(file: Path, reason: str) -> dict[str, Any]:
    LOG.warning("Qwen Fast: ignoring %s, as %s", file, reason)
    return {}


def _check_values(file: Path, config: dict[str, Any], expected: dict[str, Any], authority: str) -> None:
    for key, value in expected.items():
        if config.get(key) not in (None, value):
            raise CheckpointError(file, f"it sets {key} to {config[key]}, but {authority} {value}.")
