"""Read the files of a checkpoint as ComfyUI does."""

import json
from pathlib import Path
from typing import Any

import comfy.utils
import torch

from . import header
from .errors import DOWNLOAD_AGAIN, CheckpointError

Weights = dict[str, torch.Tensor]
Metadata = dict[str, str]

QUANTIZATION_KEY = "_quantization_metadata"

_ZIP, _PICKLE = b"PK\x03\x04", b"\x80"  # How PyTorch's checkpoints start, and its older ones.


def read(files: list[Path]) -> tuple[Weights, Metadata]:
    """The weights of all the files together, left memory-mapped wherever ComfyUI leaves them so."""
    weights: Weights = {}
    metadata: Metadata = {}
    quantized_layers: dict[str, Any] = {}
    for file in files:
        file_weights, file_metadata = _read_file(file)
        _check_agreement(file, file_weights, weights)
        weights.update(file_weights)
        metadata.update(file_metadata)
        quantized_layers.update(_quantized_layers(file, file_metadata))
    if QUANTIZATION_KEY in metadata:
        metadata[QUANTIZATION_KEY] = json.dumps({"layers": quantized_layers})
    return weights, metadata


def tensor_names(file: Path) -> list[str]:
    return list(header.entries(file) if _is_safetensors(file) else _read_file(file)[0])


def zero_tail(file: Path) -> list[str]:
    """A pickled checkpoint is a zip archive, which does not open without its tail."""
    return header.zero_tail(file) if _is_safetensors(file) else []


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(file, f"it is not readable JSON ({error}). {DOWNLOAD_AGAIN}") from error
    if not isinstance(content, dict):
        raise CheckpointError(file, f"it does not hold a JSON object. {DOWNLOAD_AGAIN}")
    return content


def _is_safetensors(file: Path) -> bool:
    """ComfyUI goes by the suffix, so a file that starts as another kind is refused."""
    with file.open("rb") as stream:
        start = stream.read(9)
    if not start:
        raise CheckpointError(file, f"the file is empty. {DOWNLOAD_AGAIN}")
    if start.startswith(b"GGUF"):
        raise CheckpointError(
            file, "it is a GGUF file. End its name in .gguf, and load it with Unet Loader (GGUF) of ComfyUI-GGUF."
        )
    has_header = start[4:] == b"\0\0\0\0{"  # The upper half of its length, and then JSON.
    if file.suffix.lower() in header.SUFFIXES:
        if start.startswith(_ZIP) and not has_header:
            raise CheckpointError(file, "it is a zip archive. Unpack it, or end its name in .pt if PyTorch saved it.")
        return True
    if has_header:
        raise CheckpointError(file, "it is a safetensors file. End its name in .safetensors.")
    if not start.startswith((_ZIP, _PICKLE)):
        raise CheckpointError(
            file, f"it is not a PyTorch checkpoint (perhaps a Git LFS pointer or a web page). {DOWNLOAD_AGAIN}"
        )
    return False


def _read_file(file: Path) -> tuple[Weights, Metadata]:
    if _is_safetensors(file):
        header.check_length(file)
    try:
        content, metadata = comfy.utils.load_torch_file(str(file), return_metadata=True)
        return {name: value for name, value in content.items() if isinstance(value, torch.Tensor)}, metadata or {}
    except Exception as error:
        if "weights_only" in str(error):  # PyTorch advises turning that off, which ComfyUI does not allow.
            raise CheckpointError(
                file, "the file is damaged, or holds Python objects that are unsafe to load. Use a safetensors file."
            ) from error
        raise CheckpointError(file, f"the file is damaged, incomplete or unreadable ({error})") from error


def _check_agreement(file: Path, new: Weights, earlier: Weights) -> None:
    """Shards may repeat a tensor, such as a marker, but a second value for it comes from another model."""
    for name in sorted(new.keys() & earlier.keys()):
        if not torch.equal(new[name].flatten().view(torch.uint8), earlier[name].flatten().view(torch.uint8)):
            raise CheckpointError(file, f"another shard has other values for {name}, so they are not of one model.")


def _quantized_layers(file: Path, metadata: Metadata) -> dict[str, Any]:
    if QUANTIZATION_KEY not in metadata:
        return {}
    try:
        return dict(json.loads(metadata[QUANTIZATION_KEY])["layers"])
    except (ValueError, LookupError, TypeError) as error:
        raise CheckpointError(file, f"its quantisation metadata is damaged. {DOWNLOAD_AGAIN}") from error
