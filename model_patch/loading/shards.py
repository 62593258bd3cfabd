"""Find the files that make up a checkpoint."""

import logging
import re
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from . import layout, naming, qkv
from .errors import DOWNLOAD_AGAIN, CheckpointError, abridged
from .files import read_json, tensor_names

LOG = logging.getLogger(__name__)

_SHARD_NAME = re.compile(r"(?P<stem>.+)-(?P<number>\d{1,5})-of-(?P<count>\d{1,5})(?P<suffix>\..+)")
_HUGGING_FACE_NUMBERS = re.compile(r"-\d{5}-of-\d{5}\.")


def file_set(file: Path) -> list[Path]:
    """Every file of the checkpoint that `file` belongs to, from an index beside it or else from its numbered name."""
    names = _indexed_names(file)
    if not names:
        names = _numbered_names(file)
        if len(names) < 2 or _stands_alone(file, [file.with_name(name) for name in names if name != file.name]):
            return [file]
    missing = [name for name in names if not (file.parent / name).is_file()]
    if missing:
        raise CheckpointError(
            file, f"its set of {len(names)} shards lacks {abridged(missing)}. Put every shard in the same folder."
        )
    return [file.parent / name for name in names]


def _stands_alone(file: Path, others: list[Path]) -> bool:
    """Whole models are numbered too, as in `epoch-3-of-10`. But a first shard can look like a model with few blocks."""
    names = _transformer_names(file)
    if layout.missing_weights(names):
        return False
    for other in others:
        with suppress(CheckpointError, OSError):  # An absent or unreadable file tells nothing.
            return not layout.missing_weights(_transformer_names(other))
    if layout.has_full_depth(names):
        return True
    if _HUGGING_FACE_NUMBERS.search(file.name):
        return False
    LOG.warning("Qwen Fast: %s is numbered like a shard, but is loaded as a whole model with fewer blocks.", file)
    return True


def _transformer_names(file: Path) -> set[str]:
    return qkv.split_names(naming.transformer_names(file, tensor_names(file)).values())


def _indexed_names(file: Path) -> list[str]:
    for index in sorted(file.parent.glob("*.index*.json")):
        try:
            names = _shard_names(index)
        except CheckpointError:
            if _is_named_for(index, file):
                raise
            continue  # A damaged index of some other model in the same folder.
        if file.name in names:
            _check_inside_folder(index, names)
            return names
    return []


def _is_named_for(index: Path, file: Path) -> bool:
    """As `model.safetensors.index.json` is for `model-00001-of-00002.safetensors`."""
    match = _SHARD_NAME.fullmatch(file.name)
    return match is not None and index.name == f"{match['stem']}{match['suffix']}.index.json"


def _shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise CheckpointError(index, f"it has no valid weight_map. {DOWNLOAD_AGAIN}")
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
