"""What a safetensors file says of itself, held against its bytes. No weight is loaded for that."""

import json
from pathlib import Path
from typing import NamedTuple

from .errors import DOWNLOAD_AGAIN, CheckpointError

SUFFIXES = (".safetensors", ".sft")

_HEADER_LIMIT = 100_000_000  # Set by the safetensors format.
# How many zero bytes at a tensor's end are suspect. A sound matrix may end in a few dead rows.
_VECTOR_TAIL, _MATRIX_TAIL = 64, 2**16


class Entry(NamedTuple):
    """Where a tensor lies in the file."""

    start: int
    end: int
    dimensions: int


def entries(file: Path) -> dict[str, Entry]:
    _check_size(file, 8)
    with file.open("rb") as stream:
        data_start = 8 + int.from_bytes(stream.read(8), "little")
        if data_start > _HEADER_LIMIT:
            raise CheckpointError(
                file, f"it is not a safetensors file (perhaps a Git LFS pointer or a web page). {DOWNLOAD_AGAIN}"
            )
        _check_size(file, data_start)
        text = stream.read(data_start - 8)
    try:
        found = {}
        for name, entry in json.loads(text).items():
            if name != "__metadata__":
                start, end = map(int, entry["data_offsets"])
                found[name] = Entry(data_start + start, data_start + end, len(entry["shape"]))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(file, f"its header is damaged or incomplete. {DOWNLOAD_AGAIN}") from error
    return found


def check_length(file: Path) -> None:
    """Under dynamic VRAM ComfyUI maps a file without checking its length."""
    _check_size(file, max((entry.end for entry in entries(file).values()), default=0))


def zero_tail(file: Path) -> list[str]:
    """The last tensors of the file, for as long as each ends in zeros. Downloaders reserve a file's length first."""
    names = []
    with file.open("rb") as stream:
        for name, entry in sorted(entries(file).items(), key=lambda item: item[1], reverse=True):
            length = min(entry.end - entry.start, _MATRIX_TAIL if entry.dimensions > 1 else _VECTOR_TAIL)
            stream.seek(entry.end - length)
            if stream.read(length) != bytes(length):
                break
            names.append(name)
    return names


def _check_size(file: Path, needed: int) -> None:
    if (size := file.stat().st_size) < needed:
        raise CheckpointError(
            file, f"the file is incomplete: it has {size:,} bytes and needs at least {needed:,}. {DOWNLOAD_AGAIN}"
        )
