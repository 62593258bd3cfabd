"""Qwen-Image 2.1 in diffusers with a seeded model's weights: the reference for the arithmetic and for speed."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import comfy.lora
import torch
from torch import Tensor

from ...recipe21 import GATE_UP, HALVES, ROPE_AXES, ROPE_THETA, TIME_FEATURES, Recipe21
from . import sequence
from .model import rounded_timesteps
from .weights import source_weights

TOKENS_PER_SLOT = 4  # diffusers marks every four tokens of an image with one row of the text
Step = Callable[[Tensor, Tensor], Tensor]


def _diffusers() -> Any:
    return importlib.import_module("diffusers.models.transformers.transformer_qwenimage21")


def diffusers_twin(patcher: Any, dtype: torch.dtype = torch.float32) -> Any:
    """It has the patcher's LoRAs and is on its device. Of an 8-bit model it has the weights before quantising."""
    return build_twin(patcher.model.model_config.recipe, patcher.load_device, dtype, patcher.patches)


def build_twin(
    recipe: Recipe21, device: torch.device, dtype: torch.dtype, patches: Mapping[str, Any] | None = None
) -> Any:
    weights: dict[str, Tensor] = {}
    for name, weight in source_weights(recipe):
        if changes := (patches or {}).get(f"diffusion_model.{name}"):
            weight = comfy.lora.calculate_weight(changes, weight.float(), name)
        names = [name.replace(GATE_UP, half) for half in HALVES] if GATE_UP in name else [name]
        weights |= dict(zip(names, weight.to(device, dtype).chunk(len(names)), strict=True))
    source = _diffusers()
    with torch.device("meta"):
        twin = source.QwenImage21Transformer2DModel(
            num_layers=recipe.blocks, num_attention_heads=recipe.heads, context_in_dim=recipe.context_dim
        )
    twin.load_state_dict(weights, assign=True)
    # These two hold fp32 tables that are not in the state dict.
    twin.pos_embed = source.QwenImage21Rope(ROPE_THETA, list(ROPE_AXES))
    twin.time_text_embed.time_proj = source.QwenImage21TemporalTimesteps(TIME_FEATURES).to(device)
    return twin.requires_grad_(False).eval()


def run_diffusers(
    twin: Any,
    x: Tensor,
    timesteps: Tensor,
    context: Tensor,
    ref_latents: Sequence[Tensor] | None = None,
    image_slots: Sequence[int] | None = None,
) -> Tensor:
    """The stand-in's call, in the twin's dtype. Timesteps are rounded to the dtype of `x`, as the stand-in's are."""
    return stepper(twin, x, context, ref_latents or (), image_slots or ())(x, timesteps)


def stepper(twin: Any, like: Tensor, context: Tensor, references: Sequence[Tensor], slots: Sequence[int]) -> Step:
    """A function of `x` and `timesteps` for one prompt. Its first call fills diffusers' prefix cache for the rest."""
    device, dtype = twin.img_in.weight.device, twin.img_in.weight.dtype
    _require_comparable(references, like)
    text, is_slot = [], []
    for piece in sequence.interleave(context, references, slots, like):
        if sequence.is_image(piece):
            text.append(context.new_zeros(len(context), sequence.rows(piece) // TOKENS_PER_SLOT, context.shape[2]))
        else:
            text.append(piece)
        is_slot += [sequence.is_image(piece)] * text[-1].shape[1]
    cache = _diffusers().QwenImage21KVCache(len(twin.transformer_blocks))
    prompt = {
        "encoder_hidden_states": torch.cat(text[:-1], 1).to(device, dtype),  # diffusers adds the target's rows itself
        "img_mask": torch.tensor([is_slot] * len(like), device=device),
        "img_shapes": [[(1, *image.shape[2:]) for image in (*references, like)]] * len(like),
        "kv_cache": cache,
    }

    def step(x: Tensor, timesteps: Tensor) -> Tensor:
        images = torch.cat([sequence.as_rows(image).to(device, dtype) for image in (*references, x)], 1)
        mode = "extract" if cache.get_layer(0).k is None else "cached"
        out = twin(images, timestep=rounded_timesteps(timesteps, x.dtype).to(device), kv_cache_mode=mode, **prompt)
        return sequence.as_image(out.sample[:, -sequence.rows(x) :], x)

    return step


def _require_comparable(references: Sequence[Tensor], target: Tensor) -> None:
    for image in (*references, target):
        shifted = any((image.shape[axis] - target.shape[axis]) % 2 for axis in (2, 3))
        if shifted or sequence.rows(image) % TOKENS_PER_SLOT:
            raise ValueError(
                f"diffusers has no counterpart of a {image.shape[3]}x{image.shape[2]} latent here: it takes tokens in "
                "fours, and does not centre a reference on the target. Use sides that are multiples of 32 pixels."
            )
