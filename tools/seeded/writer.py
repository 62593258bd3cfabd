"""Streams tensors from any device into a safetensors file, without holding the file in memory.

Threads copy into one shared mapping, because writes to a single file take turns and page faults do not.
"""

import json
import mmap
import os
import shutil
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

DTYPE_NAMES = {
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int8: "I8",
    torch.uint8: "U8",
}
ALIGNMENT = 256
HEADER_BYTES_PER_TENSOR = 256
CHUNK_BYTES = 16 * 2**20
THREADS = min(16, os.cpu_count() or 1)
Named = tuple[str, torch.Tensor]


def drawing_device() -> str:
    """Where weights for a file are made, whatever device ComfyUI was started with."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def write_tensors(path: Path, tensors: Mapping[str, torch.Tensor]) -> Path:
    return write_safetensors(path, tensors.items(), sum(tensor.nbytes for tensor in tensors.values()), len(tensors))


def write_safetensors(path: Path, tensors: Iterable[Named], most_bytes: int, most_tensors: int) -> Path:
    """The two bounds reserve room, since the header is written last. `path` appears only once it is complete."""
    data_start = (most_tensors + 1) * HEADER_BYTES_PER_TENSOR
    with written_atomically(path, most_bytes) as partial, partial.open("w+b") as file:
        file.truncate(data_start + most_bytes)
        with mmap.mmap(file.fileno(), 0) as mapping:
            header, size = copy_all(mapping, data_start, _aligned_first(tensors))
        file.truncate(data_start + size)
        file.write(_encode_header(header, data_start))
    return path


@contextmanager
def written_atomically(path: Path, most_bytes: int) -> Iterator[Path]:
    """Where to write a file that becomes `path` at the end of the block."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if (free := shutil.disk_usage(path.parent).free) < most_bytes:
        raise OSError(f"{path} needs {most_bytes / 1e9:.1f} GB, and its disk has {free / 1e9:.1f} GB free.")
    partial = path.with_name(f"{path.name}.{os.getpid()}.part")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _aligned_first(tensors: Iterable[Named]) -> Iterator[Named]:
    """The format allows no gaps, so tensors of odd sizes go last, where they cannot misalign the large ones."""
    odd = []
    for name, tensor in tensors:
        if tensor.nbytes % ALIGNMENT:
            odd.append((name, tensor))
        else:
            yield name, tensor
    yield from sorted(odd, key=lambda named: -named[1].element_size())


def copy_all(mapping: mmap.mmap, data_start: int, tensors: Iterable[Named]) -> tuple[dict[str, Any], int]:
    header: dict[str, Any] = {}
    size = 0
    staging = threading.local()
    pending: deque[Future[None]] = deque()
    with ThreadPoolExecutor(THREADS) as pool:
        for name, tensor in tensors:
            start, size = size, size + tensor.nbytes
            header[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": (start, size)}
            for offset in range(0, tensor.nbytes, CHUNK_BYTES):
                chunk = tensor.reshape(-1).view(torch.uint8)[offset : offset + CHUNK_BYTES]
                pending.append(pool.submit(_copy, mapping, data_start + start + offset, chunk, staging))
            while len(pending) > 8 * THREADS:
                pending.popleft().result()
        for copy in pending:
            copy.result()
    return header, size


def _copy(mapping: mmap.mmap, position: int, chunk: torch.Tensor, staging: threading.local) -> None:
    if chunk.is_cuda:
        if not hasattr(staging, "buffer"):
            staging.buffer = torch.empty(CHUNK_BYTES, dtype=torch.uint8, pin_memory=True)
        chunk = staging.buffer[: len(chunk)].copy_(chunk)
    np.copyto(np.frombuffer(mapping, np.uint8, len(chunk), position), chunk.numpy())


def _encode_header(header: dict[str, Any], data_start: int) -> bytes:
    room = data_start - 8
    text = json.dumps(header, separators=(",", ":")).encode()
    if len(text) > room:
        raise ValueError(f"The header needs {len(text)} bytes, and {room} were reserved.")
    return room.to_bytes(8, "little") + text.ljust(room)
