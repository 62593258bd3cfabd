"""Adds a seeded LoRA to a seeded Qwen-Image 2.1, with the patch keys that newer ComfyUI versions give it."""

from collections.abc import Collection, Iterator
from typing import Any

import comfy.lora

from ...recipe import Layer
from ...recipe21 import ATTENTION, GATE_UP, MLP, Recipe21, halves
from ..lora import factors
from ..weights import normal

PatchKey = str | tuple[str, tuple[int, int, int]]  # a weight, or a weight and (dimension, start, length)


def with_seeded_lora21(
    patcher: Any,
    strength: float = 1.0,
    *,
    targets: Collection[str] = ATTENTION + MLP,
    rank: int = 8,
    size: float = 0.1,
    seed: int = 0,
) -> Any:
    """A clone with a LoRA on each layer that `targets` names, by its name within a block or, outside, its whole name.

    On a fused MLP `img_mlp.gate_layer` and `img_mlp.proj` patch halves of `img_mlp.gate_up`, which is a target too.
    At strength 1 the change is `size` times as large as a plain weight.
    """
    known = dict(_patch_keys(patcher.model.model_config.recipe))
    if unknown := set(targets) - {layer.kind for layer in known}:
        raise ValueError(f"This model has no layer {', '.join(sorted(unknown))}.")
    chosen = {layer: key for layer, key in known.items() if layer.kind in targets}
    tensors = {}
    for layer in chosen:
        for suffix, (shape, spread) in factors("peft", layer, rank, size).items():
            name = f"{layer.name}.{suffix}"
            tensors[name] = (spread * normal(name, shape, seed)).bfloat16()
    clone = patcher.clone()
    clone.add_patches(comfy.lora.load_lora(tensors, {layer.name: key for layer, key in chosen.items()}), strength)
    return clone


def _patch_keys(recipe: Recipe21) -> Iterator[tuple[Layer, PatchKey]]:
    for layer in recipe.layers():
        weight = f"diffusion_model.{layer.name}.weight"
        yield layer, weight
        if layer.kind == GATE_UP:
            for index, half in enumerate(halves(layer)):
                yield half, (weight, (0, index * half.outputs, half.outputs))
