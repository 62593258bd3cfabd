"""Writes seeded Qwen-Image 2.1 files for the stock loaders. A card draws and quantises them, if there is one."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ...recipe import LORA_RANK
from ...recipe21 import Recipe21
from ..formats import FP8, has_scales, quantise, size_bound
from ..lora import factors
from ..weights import linear_weights, normal
from ..writer import Named, drawing_device, write_safetensors, write_tensors
from .weights import source_weights

LORA_SIZE = 0.1  # its change, as a share of a plain weight


def write_model_file21(path: Path, **recipe_fields: Any) -> Path:
    """Full size, unless fields of `Recipe21` say otherwise. All blocks differ, so one taken for another shows."""
    recipe = Recipe21(**recipe_fields)
    return write_safetensors(path, _stored_tensors(recipe), size_bound(recipe), 6 * len(recipe.layers()))


def write_lora_file21(path: Path, rank: int = LORA_RANK, **recipe_fields: Any) -> Path:
    """On every block layer. As trainers do, it names the halves of the MLP's first layer apart."""
    recipe, lora = Recipe21(**recipe_fields, fused_mlp=False), {}
    for layer in recipe.layers():
        if layer.block is not None:
            for suffix, (shape, spread) in factors("peft", layer, rank, LORA_SIZE).items():
                name = f"transformer.{layer.name}.{suffix}"
                lora[name] = (spread * normal(name, shape, recipe.seed, drawing_device())).bfloat16()
    return write_tensors(path, lora)


def _stored_tensors(recipe: Recipe21) -> Iterator[Named]:
    plain = FP8 if recipe.format == "fp8" else torch.bfloat16
    for name, norm in itertools.takewhile(lambda named: named[1].ndim == 1, source_weights(recipe)):
        yield name, norm.to(plain)
    for layer in recipe.layers():
        weight = linear_weights(recipe, layer, drawing_device())[0]
        stored = quantise(recipe, layer, weight.float()) if has_scales(recipe, layer) else {"weight": weight.to(plain)}
        for suffix, tensor in stored.items():
            yield f"{layer.name}.{suffix}", tensor
