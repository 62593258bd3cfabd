"""Stores seeded weights the way each kind of published file does."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..recipe import MODULATION, Layer, Recipe
from .weights import largest_input, linear_weights, other_weights
from .writer import write_safetensors

FP8 = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8).max
Tensors = dict[str, torch.Tensor]


def seeded_state_dict(recipe: Recipe) -> Tensors:
    return dict(_stored_tensors(recipe, "cpu"))


def write_model_file(path: Path, **recipe_fields: Any) -> Path:
    """Write a file that the stock loader reads: full width and 60 blocks, unless fields of `Recipe` say otherwise."""
    recipe = Recipe(**recipe_fields)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return write_safetensors(path, _stored_tensors(recipe, device), size_bound(recipe), 5 * len(recipe.layers()))


def size_bound(recipe: Recipe) -> int:
    """A little more than the bytes that the recipe's tensors take."""

    def size(layer: Layer) -> int:
        narrow = recipe.format == "fp8" or has_scales(recipe, layer)
        return layer.outputs * (layer.inputs * (1 if narrow else 2) + 16)

    return sum(map(size, recipe.layers())) + 2**20


def _stored_tensors(recipe: Recipe, device: str) -> Iterator[tuple[str, torch.Tensor]]:
    plain = FP8 if recipe.format == "fp8" else torch.bfloat16
    for name, tensor in other_weights(recipe, device):
        yield name, tensor.to(plain)
    for layer in recipe.layers():
        weight, bias = linear_weights(recipe, layer, device)
        stored = quantise(recipe, layer, weight.float()) if has_scales(recipe, layer) else {"weight": weight.to(plain)}
        for suffix, tensor in {**stored, "bias": bias.to(plain)}.items():
            yield f"{layer.name}.{suffix}", tensor


def has_scales(recipe: Recipe, layer: Layer) -> bool:
    if recipe.format in ("bf16", "fp8") or layer.block is None:
        return False
    left_out_of_mixed = layer.kind == "txt_mlp.net.2" or (layer.block == 0 and layer.kind in MODULATION)
    return not (recipe.format == "fp8_mixed" and left_out_of_mixed)


def quantise(recipe: Recipe, layer: Layer, weight: torch.Tensor) -> Tensors:
    if recipe.format == "int8_convrot":
        return _int8_convrot(weight)
    scale = weight.abs().amax() / FP8_MAX
    stored = {"weight": (weight / scale).clamp_(-FP8_MAX, FP8_MAX).to(FP8), "weight_scale": scale}
    if recipe.format == "fp8_scaled":
        return stored | _describe(format="float8_e4m3fn")
    if layer.kind in (*MODULATION, "img_mlp.net.2"):
        return stored | _describe(format="float8_e4m3fn", full_precision_matrix_mult=True)
    input_scale = torch.tensor(largest_input(recipe, layer) / FP8_MAX)
    return stored | {"input_scale": input_scale} | _describe(format="float8_e4m3fn")


def _int8_convrot(weight: torch.Tensor) -> Tensors:
    group = 256 if weight.shape[1] % 256 == 0 else 64
    rotated = (weight.view(-1, group) @ _hadamard(group, weight.device)).view_as(weight)
    scale = (rotated.abs().amax(dim=1, keepdim=True) / 127).clamp_(min=1e-12)
    stored = {"weight": rotated.div_(scale).round_().to(torch.int8), "weight_scale": scale}
    return stored | _describe(format="int8_tensorwise", convrot=True, convrot_groupsize=group)


@functools.cache
def _hadamard(size: int, device: torch.device) -> torch.Tensor:
    """The symmetric orthogonal matrix of convrot: a Kronecker power of the 4x4 one with a negative antidiagonal."""
    four = (0.5 - torch.eye(4).flip(1)).to(device)
    return four if size == 4 else torch.kron(_hadamard(size // 4, device), four)


def _describe(**settings: object) -> Tensors:
    return {"comfy_quant": torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)}
