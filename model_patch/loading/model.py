"""Load a Qwen-Image model: read its files, put them in the form ComfyUI expects, and let ComfyUI build it."""

import json
from pathlib import Path
from typing import Any

import comfy.sd
import comfy.utils
import torch

from ..host.types import Patcher
from . import config, files, layout, qkv
from .files import QUANTIZATION_KEY, CheckpointError, Metadata, Weights

_MODEL_OPTIONS: dict[str, dict[str, Any]] = {
    "default": {},
    "fp8_e4m3fn": {"dtype": torch.float8_e4m3fn},
    "fp8_e4m3fn_fast": {"dtype": torch.float8_e4m3fn, "fp8_optimizations": True},
    "fp8_e5m2": {"dtype": torch.float8_e5m2},
}
_OLD_FP8_MARKER = "scaled_fp8"


def load_model(path: str, weight_dtype: str = "default") -> Patcher:
    """The ModelPatcher for a single file, or for the set that a shard belongs to. It has no speed mode yet."""
    if weight_dtype not in _MODEL_OPTIONS:
        raise ValueError(f"There is no weight_dtype {weight_dtype!r}. Choose one of: {', '.join(_MODEL_OPTIONS)}.")
    return load_patcher(path, dict(_MODEL_OPTIONS[weight_dtype]))


def load_patcher(path: str, model_options: dict[str, Any], disable_dynamic: bool = False) -> Patcher:
    """Has the signature of `comfy.sd.load_diffusion_model`: ComfyUI calls it again for non-dynamic and GPU copies."""
    file = Path(path)
    weights, metadata, reference_method = read_checkpoint(file)
    patcher: Patcher | None = comfy.sd.load_diffusion_model_state_dict(
        weights, model_options=model_options, metadata=metadata, disable_dynamic=disable_dynamic
    )
    if patcher is None:
        raise CheckpointError(file, "this ComfyUI does not recognise the model. Update ComfyUI.")
    if reference_method is not None:
        patcher.model.diffusion_model.default_ref_method = reference_method
    patcher.cached_patcher_init = (load_patcher, (path, model_options))
    return patcher


def read_checkpoint(file: Path) -> tuple[Weights, Metadata, str | None]:
    """Checked weights under ComfyUI's names, their metadata, and the reference method that config.json asks for."""
    shards = files.file_set(file)
    weights, metadata = files.read(shards)
    weights, metadata = _transformer_weights(weights, metadata)
    layout.check_architecture(file, weights)
    weights = qkv.split_merged(file, weights)
    layout.check_complete(file, weights)
    found = config.find(file, sharded=len(shards) > 1)
    return weights, metadata, config.apply(found, weights) if found else None


def _transformer_weights(weights: Weights, metadata: Metadata) -> tuple[Weights, Metadata]:
    """Drop the name prefix and other models' weights, and give each quantised layer its `comfy_quant` entry.

    Formats kept in the metadata or in the old scaled-fp8 form then follow a layer when it is split.
    """
    prefix = layout.name_prefix(weights)
    kept = {
        name.removeprefix(prefix): tensor
        for name, tensor in weights.items()
        if name.startswith(prefix) or name == _OLD_FP8_MARKER
    }
    formats = {}
    if QUANTIZATION_KEY in metadata:
        layers = json.loads(metadata[QUANTIZATION_KEY])["layers"]
        layers = {name.removeprefix(prefix): layer for name, layer in layers.items()}
        formats[QUANTIZATION_KEY] = json.dumps({"layers": layers})
    kept, _ = comfy.utils.convert_old_quants(kept, "", metadata=formats)
    return kept, {key: value for key, value in metadata.items() if key != QUANTIZATION_KEY}
