"""Find the files of a checkpoint, check that they are whole, and read them as ComfyUI does."""

import json
import re
from pathlib import Path, PureWindowsPath
from typing import Any

import comfy.utils
import torch

Weights = dict[str, torch.Tensor]
Metadata = dict[str, str]

QUANTIZATION_KEY = "_quantization_metadata"

_SHARD_NAME = re.compile(r"(?P<stem>.+)-(?P<number>\d{1,5})-of-(?P<count>\d{1,5})(?P<suffix>\..+)")
_HEADER_LIMIT = 100_000_000  # Set by the safetensors format.
_DOWNLOAD_AGAIN = "Download it again."


class CheckpointError(ValueError):
    """A model cannot be loaded. The message names the file at fault and the cause."""

    def __init__(self, file: Path, cause: str) -> None:
        super().__init__(f"Cannot load {file}: {cause}")


def file_set(file: Path) -> list[Path]:
    """Every file of the checkpoint that `file` belongs to, from an index beside it or else from its numbered name."""
    names = _indexed_names(file) or _numbered_names(file) or [file.name]
    missing = [name for name in names if not (file.parent / name).is_file()]
    if missing and len(names) > 1:
        raise CheckpointError(
            file,
            f"missing shard {abridged(missing)} ({len(missing)} of {len(names)}). Put every shard in the same folder.",
        )
    return [file.parent / name for name in names]


def read(files: list[Path]) -> tuple[Weights, Metadata]:
    """The weights of all the files together, left memory-mapped wherever ComfyUI leaves them so."""
    weights: Weights = {}
    metadata: Metadata = {}
    quantized_layers: dict[str, Any] = {}
    for file in files:
        file_weights, file_metadata = _read_file(file)
        weights.update(file_weights)
        metadata.update(file_metadata)
        quantized_layers.update(_quantized_layers(file, file_metadata))
    if QUANTIZATION_KEY in metadata:
        metadata[QUANTIZATION_KEY] = json.dumps({"layers": quantized_layers})
    return weights, metadata


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(file, f"it is not readable JSON ({error}). {_DOWNLOAD_AGAIN}") from error
    if not isinstance(content, dict):
        raise CheckpointError(file, f"it does not hold a JSON object. {_DOWNLOAD_AGAIN}")
    return content


def abridged(names: list[str], limit: int = 3) -> str:
    shown = ", ".join(names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


def _indexed_names(file: Path) -> list[str]:
    for index in sorted(file.parent.glob("*.index*.json")):
        try:
            names = _shard_names(index)
        except CheckpointError:
            if file.name.startswith(index.name.partition(".")[0] + "-"):
                raise
            continue  # A damaged index of some other model in the same folder.
        if file.name in names:
            _check_inside_folder(index, names)
            return names
    return []


def _shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise CheckpointError(index, f"it has no valid weight_map. {_DOWNLOAD_AGAIN}")
    return sorted(set(weight_map.values()))


def _check_inside_folder(index: Path, names: list[str]) -> None:
    """Judges names, not resolved paths: download caches keep shards as links to files elsewhere."""
    for name in names:
        # Windows' rules are the stricter: they see both kinds of slash, and drives.
        if name in ("", "..") or PureWindowsPath(name).name != name:
            raise CheckpointError(index, f"the shard name {name!r} is not that of a file in the index's own folder.")


def _numbered_names(file: Path) -> list[str]:
    match = _SHARD_NAME.fullmatch(file.name)
    if match is None or not 1 <= int(match["number"]) <= int(match["count"]):
        return []
    stem, number, count, suffix = match.groups()
    return [f"{stem}-{i:0{len(number)}}-of-{count}{suffix}" for i in range(1, int(count) + 1)]


def _read_file(file: Path) -> tuple[Weights, Metadata]:
    if file.suffix.lower() in (".safetensors", ".sft"):
        _check_whole(file)
    try:
        content, metadata = comfy.utils.load_torch_file(str(file), return_metadata=True)
        return {name: value for name, value in content.items() if isinstance(value, torch.Tensor)}, metadata or {}
    except Exception as error:
        raise CheckpointError(file, f"the file is damaged, incomplete or unreadable ({error})") from error


def _check_whole(file: Path) -> None:
    """Under dynamic VRAM ComfyUI maps a file without checking its length."""
    size, needed = file.stat().st_size, _declared_size(file)
    if size < needed:
        raise CheckpointError(
            file, f"the file is incomplete: it has {size:,} bytes and needs at least {needed:,}. {_DOWNLOAD_AGAIN}"
        )


def _declared_size(file: Path) -> int:
    """The size that a safetensors file claims, as far as the part of it that exists can tell."""
    with file.open("rb") as stream:
        start = stream.read(8)
        header_size = int.from_bytes(start, "little")
        if len(start) < 8:
            return 8
        if header_size > _HEADER_LIMIT:
            raise CheckpointError(
                file, f"it is not a safetensors file (perhaps a Git LFS pointer or a web page). {_DOWNLOAD_AGAIN}"
            )
        header = stream.read(header_size)
    if len(header) < header_size:
        return 8 + header_size
    try:
        ends = [int(entry["data_offsets"][1]) for name, entry in json.loads(header).items() if name != "__metadata__"]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(file, f"its header is damaged or incomplete. {_DOWNLOAD_AGAIN}") from error
    return 8 + header_size + max(ends, default=0)


def _quantized_layers(file: Path, metadata: Metadata) -> dict[str, Any]:
    if QUANTIZATION_KEY not in metadata:
        return {}
    try:
        return dict(json.loads(metadata[QUANTIZATION_KEY])["layers"])
    except (ValueError, LookupError, TypeError) as error:
        raise CheckpointError(file, f"its quantisation metadata is damaged. {_DOWNLOAD_AGAIN}") from error
