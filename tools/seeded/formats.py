"""Stores seeded weights the way each kind of published file does."""

import functools
import importlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..recipe import KITCHEN_FORMATS, MODULATION, Layer, Recipe
from .weights import largest_input, linear_weights, other_weights
from .writer import drawing_device, write_safetensors

FP8 = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8).max
Tensors = dict[str, torch.Tensor]
LAYOUTS = {
    "nvfp4": "TensorCoreNVFP4Layout",
    "mxfp8": "TensorCoreMXFP8Layout",
    "convrot_w4a4": "TensorCoreConvRotW4A4Layout",
    "asym_w4a8_int8": "AsymW4A8Int8Layout",
}
# The layers of `nvfp4_mixed` that are not in nvfp4. Neighbours differ, within each Q, K and V too.
MIXED = {
    "attn.to_k": "convrot_w4a4",
    "attn.to_v": "fp8_scaled",
    "attn.add_k_proj": "mxfp8",
    "attn.to_out.0": "int8_convrot",
    "img_mlp.net.2": "mxfp8",
    "img_mlp.out": "mxfp8",
    "txt_mlp.net.2": "convrot_w4a4",
}


def seeded_state_dict(recipe: Recipe) -> Tensors:
    return dict(_stored_tensors(recipe, "cpu"))


def write_model_file(path: Path, **recipe_fields: Any) -> Path:
    """Write a file that the stock loader reads: full width and 60 blocks, unless fields of `Recipe` say otherwise."""
    recipe = Recipe(**recipe_fields)
    device = drawing_device()
    return write_safetensors(path, _stored_tensors(recipe, device), size_bound(recipe), 6 * len(recipe.layers()))


def size_bound(recipe: Recipe) -> int:
    """A little more than the bytes that the recipe's tensors take."""

    def size(layer: Layer) -> int:
        narrow = recipe.format == "fp8" or has_scales(recipe, layer)
        block_scales = layer.inputs // 16 if recipe.format in KITCHEN_FORMATS else 0
        return layer.outputs * (layer.inputs * (1 if narrow else 2) + block_scales + 16)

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
    format = MIXED.get(layer.kind, "nvfp4") if recipe.format == "nvfp4_mixed" else recipe.format
    if format in LAYOUTS:
        return _by_kitchen(format, weight)
    if format == "int8_convrot":
        return _int8_convrot(weight)
    scale = weight.abs().amax() / FP8_MAX
    stored = {"weight": (weight / scale).clamp_(-FP8_MAX, FP8_MAX).to(FP8), "weight_scale": scale}
    if format == "fp8_scaled":
        return stored | _describe(format="float8_e4m3fn")
    if layer.kind in (*MODULATION, "img_mlp.net.2"):
        return stored | _describe(format="float8_e4m3fn", full_precision_matrix_mult=True)
    input_scale = torch.tensor(largest_input(recipe, layer) / FP8_MAX)
    return stored | {"input_scale": input_scale} | _describe(format="float8_e4m3fn")


def _by_kitchen(format: str, weight: torch.Tensor) -> Tensors:
    """comfy-kitchen's own quantiser writes these, in plain PyTorch, which any card runs."""
    kitchen, tensors = importlib.import_module("comfy_kitchen"), importlib.import_module("comfy_kitchen.tensor")
    with kitchen.use_backend("eager"):
        parts = tensors.QuantizedTensor.from_float(weight, LAYOUTS[format]).state_dict("weight")
    if format == "mxfp8":  # files hold its exponents as bytes
        parts["weight_scale"] = parts["weight_scale"].view(torch.uint8)
    return {name: part.contiguous() for name, part in parts.items()} | _describe(format=format)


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
