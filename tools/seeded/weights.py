"""The bf16 weights that every format is made from.

Each tensor has its own random stream, named after it, so it does not depend on the depth or on the order of work.
A GPU draws other numbers from a seed than a CPU does.
"""

import zlib
from collections.abc import Iterator, Sequence

import torch

from ..recipe import HEAD_WIDTH, Layer, Recipe
from . import real_range

BIAS_SPREAD = 0.1
QK_NORMS = ("norm_q", "norm_k", "norm_added_q", "norm_added_k")


def normal(name: str, shape: Sequence[int], seed: int, device: str = "cpu") -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(zlib.crc32(f"{seed}:{name}".encode()))
    return torch.randn(tuple(shape), generator=generator, device=device, dtype=torch.float32)


def linear_weights(recipe: Recipe, layer: Layer, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Weight and bias. Layers keep their input's variance; shifts, scales and gates then come out near 0.3."""
    weight = normal(f"{layer.name}.weight", (layer.outputs, layer.inputs), recipe.seed, device).mul_(layer.inputs**-0.5)
    bias = normal(f"{layer.name}.bias", (layer.outputs,), recipe.seed, device).mul_(BIAS_SPREAD)
    if recipe.profile == "real_range":
        real_range.stretch(recipe, layer, weight, bias)
    return weight.bfloat16(), bias.bfloat16()


def other_weights(recipe: Recipe, device: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Norm weights, and the tensors by which ComfyUI tells Edit-2511 and Layered from the rest."""
    norms = {"txt_norm.weight": recipe.context_dim}
    for block in range(recipe.blocks):
        norms |= {f"transformer_blocks.{block}.attn.{norm}.weight": HEAD_WIDTH for norm in QK_NORMS}
    for name, size in norms.items():
        yield name, (1.25 + 0.2 * normal(name, (size,), recipe.seed, device)).bfloat16()
    if recipe.layered:
        name = "time_text_embed.addition_t_embedding.weight"
        yield name, (0.2 * normal(name, (2, recipe.width), recipe.seed, device)).bfloat16()
    if recipe.default_ref_method == "index_timestep_zero":
        yield "__index_timestep_zero__", torch.empty(0, dtype=torch.bfloat16, device=device)


def largest_input(recipe: Recipe, layer: Layer) -> float:
    """A bound on a block layer's inputs, as calibration would find it."""
    return real_range.largest_input(recipe, layer) if recipe.profile == "real_range" else 16.0
