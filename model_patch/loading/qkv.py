"""Split merged Q/K/V projections into the three layers that ComfyUI and LoRAs address, without copying weights."""

from collections.abc import Iterable
from pathlib import Path

import torch

from ..host.file_ranges import with_own_storage
from .errors import CheckpointError
from .files import Weights

_MERGED = {
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_qkv": ("to_q", "to_k", "to_v"),
}
# These describe the layer's format, its levels or its input, so each part needs all of it, whatever its length.
_WHOLE_LAYER = ("comfy_quant", "input_scale", "pre_quant_scale", "weight_codebook")
# nvfp4 and mxfp8 store their one-byte block scales in tiles of this many rows.
_SCALE_TILE_ROWS = 128


def split_merged(file: Path, weights: Weights) -> Weights:
    """A merged layer's rows are Q, then K, then V. If a file holds both forms, the separate one counts, as in stock."""
    result = {}
    for name, tensor in weights.items():
        layer, _, parameter = name.rpartition(".")
        attention, _, projection = layer.rpartition(".")
        if projection not in _MERGED:
            result[name] = tensor
            continue
        targets = [f"{attention}.{part}" for part in _MERGED[projection]]
        if f"{layer}.weight" not in weights or all(f"{target}.weight" in weights for target in targets):
            continue
        parts = _parts(parameter, tensor, weights[f"{layer}.weight"].shape[0])
        if parts is None:
            raise CheckpointError(file, f"{name}, of shape {list(tensor.shape)}, cannot be split into Q, K and V.")
        result.update({f"{target}.{parameter}": part for target, part in zip(targets, parts, strict=True)})
    return result


def split_names(names: Iterable[str]) -> set[str]:
    """The names that `split_merged` would give."""
    result = set()
    for name in names:
        merged = next((merged for merged in _MERGED if f".{merged}." in name), None)
        result |= {name.replace(merged, part) for part in _MERGED[merged]} if merged else {name}
    return result


def _parts(parameter: str, tensor: torch.Tensor, rows: int) -> list[torch.Tensor] | None:
    if parameter in _WHOLE_LAYER or tensor.numel() == 1:
        return [tensor.clone() for _ in range(3)]
    if parameter.startswith("weight_scale") and tensor.numel() == 3:
        return [scale.clone() for scale in tensor.flatten()]
    tiled = parameter == "weight_scale" and tensor.element_size() == 1
    if tensor.shape[0] != rows or rows % (3 * _SCALE_TILE_ROWS if tiled else 3):
        return None
    return [with_own_storage(part) for part in tensor.contiguous().chunk(3)]
