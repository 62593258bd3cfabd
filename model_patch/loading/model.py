"""Load a Qwen-Image model: read its files, put them in the form ComfyUI expects, and let ComfyUI build it."""

import json
import logging
from pathlib import Path
from typing import Any

import comfy.sd
import comfy.utils
import torch

from ..host.types import Patcher
from . import config, files, layout, naming, qkv, reference_method, shards
from .errors import DOWNLOAD_AGAIN, CheckpointError, abridged
from .files import QUANTIZATION_KEY, Metadata, Weights

LOG = logging.getLogger(__name__)

_MODEL_OPTIONS: dict[str, dict[str, Any]] = {
    "default": {},
    "fp8_e4m3fn": {"dtype": torch.float8_e4m3fn},
    "fp8_e4m3fn_fast": {"dtype": torch.float8_e4m3fn, "fp8_optimizations": True},
    "fp8_e5m2": {"dtype": torch.float8_e5m2},
}


def load_model(path: str, weight_dtype: str = "default") -> Patcher:
    """The ModelPatcher for a single file, or for the set that a shard belongs to. It has no speed mode yet."""
    if weight_dtype not in _MODEL_OPTIONS:
        raise ValueError(f"There is no weight_dtype {weight_dtype!r}. Choose one of: {', '.join(_MODEL_OPTIONS)}.")
    return load_patcher(path, dict(_MODEL_OPTIONS[weight_dtype]))


def load_patcher(path: str, model_options: dict[str, Any], disable_dynamic: bool = False) -> Patcher:
    """Has the signature of `comfy.sd.load_diffusion_model`: ComfyUI calls it again for non-dynamic and GPU copies."""
    file = Path(path)
    weights, metadata, method = read_checkpoint(file)
    patcher: Patcher | None = comfy.sd.load_diffusion_model_state_dict(
        weights, model_options=model_options, metadata=metadata, disable_dynamic=disable_dynamic
    )
    if patcher is None:
        raise CheckpointError(file, "this ComfyUI does not recognise the model. Update ComfyUI.")
    if method == config.UNKNOWN_METHOD:
        reference_method.require_from_workflow(patcher, file)
    elif method is not None:
        patcher.model.diffusion_model.default_ref_method = method
    patcher.cached_patcher_init = (load_patcher, (path, model_options))
    return patcher


def read_checkpoint(file: Path) -> tuple[Weights, Metadata, str | None]:
    """Checked weights under ComfyUI's names, their metadata, and the reference method as `config.apply` gives it."""
    parts = shards.file_set(file)
    stored, metadata = files.read(parts)
    names = naming.transformer_names(file, stored)
    weights = {name: stored[stored_name] for stored_name, name in names.items()}
    has_lora = any(map(naming.is_lora, stored))
    layout.check_architecture(file, weights, has_lora)
    _check_tails(parts, names)
    weights, metadata = _with_formats(weights, metadata, naming.prefix(file, stored))
    weights = qkv.split_merged(file, weights)
    layout.check_complete(file, weights)
    weights = layout.with_unused_layers(weights)
    if has_lora:
        LOG.warning("Qwen Fast: %s also holds LoRA weights. As in Load Diffusion Model, they are not applied.", file)
    return weights, metadata, config.apply(parts, weights)


def _check_tails(parts: list[Path], names: dict[str, str]) -> None:
    never_zero = layout.never_zero(names.values())
    for part in parts:
        if lost := [name for name in files.zero_tail(part) if names.get(name) in never_zero]:
            raise CheckpointError(
                part, f"the file is incomplete: it ends in zeros, in place of {abridged(lost)}. {DOWNLOAD_AGAIN}"
            )


def _with_formats(weights: Weights, metadata: Metadata, prefix: str) -> tuple[Weights, Metadata]:
    """Give each quantised layer its `comfy_quant` entry.

    Formats kept in the metadata or in the old scaled-fp8 form then follow a layer when it is split.
    """
    formats = {}
    if QUANTIZATION_KEY in metadata:
        layers = json.loads(metadata[QUANTIZATION_KEY])["layers"]
        layers = {name.removeprefix(prefix): layer for name, layer in layers.items()}
        formats[QUANTIZATION_KEY] = json.dumps({"layers": layers})
    weights, _ = comfy.utils.convert_old_quants(weights, "", metadata=formats)
    return weights, {key: value for key, value in metadata.items() if key != QUANTIZATION_KEY}
