"""Seeded GGUF files, laid out as the published ones: packed block layers, other matrices in BF16, vectors in F32."""

import itertools
import math
import mmap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from ...kernels.gguf_types import PACKINGS
from ..recipe import Recipe
from .gguf_encoding import encode
from .weights import linear_weights, other_weights
from .writer import Named, copy_all, drawing_device, written_atomically

ALIGNMENT = gguf.GGUF_DEFAULT_ALIGNMENT
Shapes = Mapping[str, Sequence[int]]


def write_gguf_file(path: Path, recipe: Recipe, types: Sequence[str], vectors: str = "F32") -> Path:
    """The 20B model. Its block layers take `types` in turn, and `vectors` is the type of its norms and biases."""
    device = drawing_device()
    return write_gguf(path, _shapes(recipe), _weights(recipe, device), types, vectors)


def write_gguf(
    path: Path, shapes: Shapes, tensors: Iterable[Named], types: Sequence[str], vectors: str = "F32"
) -> Path:
    """`tensors` come in the order of `shapes`. The package writes the header, and threads copy the rest."""
    chosen = _types(shapes, types, vectors)
    size = _total(shapes, chosen)
    with written_atomically(path, size) as partial:
        writer = gguf.GGUFWriter(partial, "qwen_image")
        for name, shape in shapes.items():
            writer.add_tensor_info(name, shape, np.dtype(np.float32), _size(shape, chosen[name]), chosen[name])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        start = _aligned(partial.stat().st_size)
        with partial.open("r+b") as file:
            file.truncate(start + size)
            with mmap.mmap(file.fileno(), 0) as mapping:
                copy_all(mapping, start, ((name, _bytes(tensor, chosen[name])) for name, tensor in tensors))
    return path


def _shapes(recipe: Recipe) -> Shapes:
    shapes: dict[str, Sequence[int]] = {name: tensor.shape for name, tensor in other_weights(recipe, "cpu")}
    for layer in recipe.layers():
        shapes |= {f"{layer.name}.weight": (layer.outputs, layer.inputs), f"{layer.name}.bias": (layer.outputs,)}
    return shapes


def _weights(recipe: Recipe, device: str) -> Iterator[Named]:
    yield from other_weights(recipe, device)
    for layer in recipe.layers():
        yield from zip(
            (f"{layer.name}.weight", f"{layer.name}.bias"), linear_weights(recipe, layer, device), strict=True
        )


def _types(shapes: Shapes, types: Sequence[str], vectors: str = "F32") -> dict[str, gguf.GGMLQuantizationType]:
    turns = itertools.cycle(types)
    names = {
        name: vectors if len(shape) == 1 else next(turns) if name.startswith("transformer_blocks.") else "BF16"
        for name, shape in shapes.items()
    }
    return {name: gguf.GGMLQuantizationType[type] for name, type in names.items()}


def _size(shape: Sequence[int], type: gguf.GGMLQuantizationType) -> int:
    values, size = gguf.GGML_QUANT_SIZES[type]
    return math.prod(shape) // values * size


def _total(shapes: Shapes, types: Mapping[str, gguf.GGMLQuantizationType]) -> int:
    return sum(_aligned(_size(shape, types[name])) for name, shape in shapes.items())


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def _bytes(tensor: Tensor, type: gguf.GGMLQuantizationType) -> Tensor:
    """The package encodes a few types that we do not, on the CPU."""
    if type.name in PACKINGS:
        stored = encode(tensor, PACKINGS[type.name]).flatten()
    else:
        stored = torch.from_numpy(gguf.quantize(tensor.float().cpu().numpy(), type)).flatten()
    return torch.nn.functional.pad(stored, (0, -len(stored) % ALIGNMENT))
