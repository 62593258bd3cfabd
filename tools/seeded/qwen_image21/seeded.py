"""A seeded Qwen-Image 2.1 MODEL, loaded by ComfyUI's own loader, and the CONDITIONING and LATENT to sample it with."""

from collections.abc import Sequence
from typing import Any
from unittest.mock import patch

import comfy.model_detection
import comfy.sd
import torch

from ...recipe21 import CHANNELS, PIXELS_PER_TOKEN, Recipe21
from ..formats import FP8
from ..weights import normal
from .family import Config
from .weights import stored_weights

NARROW_CONTEXT = 64


def seeded_model21(
    blocks: int = 2,
    heads: int = 2,
    context_dim: int = NARROW_CONTEXT,
    fused_mlp: bool = True,
    format: str = "bf16",
    dtype: torch.dtype | None = None,
    seed: int = 0,
    disable_dynamic: bool = False,
) -> Any:
    """A new ModelPatcher. `dtype` is what it computes in; ComfyUI's choice is bf16 on a recent card, fp32 on a CPU."""
    return load(Recipe21(blocks, heads, context_dim, format, seed=seed, fused_mlp=fused_mlp), dtype, disable_dynamic)


def load(recipe: Recipe21, dtype: torch.dtype | None = None, disable_dynamic: bool = False) -> Any:
    weights = stored_weights(recipe, dtype or torch.bfloat16)
    options = {"dtype": FP8 if recipe.format == "fp8" else dtype}
    with detected_as(recipe, dtype):
        patcher = comfy.sd.load_diffusion_model_state_dict(weights, options, disable_dynamic=disable_dynamic)
    patcher.cached_patcher_init = (load, (recipe, dtype))
    return patcher


def detected_as(recipe: Recipe21, dtype: torch.dtype | None) -> Any:
    """A `with` block in which ComfyUI's loader takes any weights for the recipe's."""
    config = Config(recipe, dtype)
    detected = {"detect_unet_config": lambda *_, **__: {}, "model_config_from_unet_config": lambda *_, **__: config}
    return patch.multiple(comfy.model_detection, **detected)  # type: ignore[call-overload]


def seeded_conditioning21(
    tokens: int = 16,
    seed: int = 0,
    *,
    context_dim: int = NARROW_CONTEXT,
    references: Sequence[tuple[int, int]] = (),
    slots: Sequence[int] | None = None,
) -> list[list[Any]]:
    """`references` gives each one's width and height in pixels, and `slots` the text row that it goes in front of.

    By default the references are spread evenly through the text.
    """
    extras: dict[str, Any] = {"pooled_output": None}
    if references:
        evenly = (tokens * (index + 1) // (len(references) + 1) for index in range(len(references)))
        extras["image_slots"] = list(evenly if slots is None else slots)
        extras["reference_latents"] = [
            normal(f"reference {index}", _latent_shape(*size), seed) for index, size in enumerate(references)
        ]
    return [[normal("text", (1, tokens, context_dim), seed), extras]]


def seeded_latent21(width: int, height: int, seed: int = 0, *, batch: int = 1) -> dict[str, Any]:
    """A LATENT for a picture of that size in pixels."""
    return {"samples": normal("latent", _latent_shape(width, height, batch), seed)}


def model_arguments(
    latent: dict[str, Any], conditioning: list[list[Any]], timestep: float, device: torch.device, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, list[torch.Tensor], list[int]]:
    """`x, timesteps, context, ref_latents, image_slots`, as a sampler hands them to the network."""
    (text, extras), batch = conditioning[0], len(latent["samples"])
    context, *references = (
        tensor.to(device, dtype).repeat_interleave(batch, 0) for tensor in (text, *extras.get("reference_latents", ()))
    )
    timesteps = torch.full((batch,), timestep, device=device)
    return latent["samples"].to(device, dtype), timesteps, context, references, extras.get("image_slots", [])


def _latent_shape(width: int, height: int, batch: int = 1) -> tuple[int, ...]:
    return batch, CHANNELS, height // PIXELS_PER_TOKEN, width // PIXELS_PER_TOKEN
