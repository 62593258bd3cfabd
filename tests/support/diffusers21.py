"""Qwen-Image 2.1 in diffusers with a seeded model's weights: an fp32 reference that shares no code with ComfyUI's."""

import comfy.lora
import pytest
import torch
from stand_in21 import interleave

from qwen_fast.tools.recipe21 import GATE_UP, HALVES
from qwen_fast.tools.seeded.qwen_image21.weights import source_weights

TOKENS_PER_SLOT = 4  # diffusers marks every four tokens of an image with one row of the text


def _source():
    """Skips the test where diffusers is missing."""
    return pytest.importorskip("diffusers.models.transformers.transformer_qwenimage21")


def diffusers_twin(patcher):
    """It has the patcher's LoRAs and is on its device. Of an 8-bit model it has the weights before quantising."""
    recipe, weights = patcher.model.recipe, {}
    for name, weight in source_weights(recipe):
        weight = comfy.lora.calculate_weight(patcher.patches.get(f"diffusion_model.{name}", []), weight.float(), name)
        names = [name.replace(GATE_UP, half) for half in HALVES] if GATE_UP in name else [name]
        weights |= dict(zip(names, weight.chunk(len(names)), strict=True))
    twin = _source().QwenImage21Transformer2DModel(
        num_layers=recipe.blocks, num_attention_heads=recipe.heads, context_in_dim=recipe.context_dim
    )
    twin.load_state_dict(weights)
    return twin.to(patcher.load_device).requires_grad_(False).eval()


def run_diffusers(twin, x, timesteps, context, ref_latents=None, image_slots=None):
    """Takes ComfyUI's arguments, and rounds the timesteps to the dtype of `x` as it does."""
    images, text, is_slot = [*(ref_latents or ()), x], [], []
    assert not any(side % 2 for image in images for side in image.shape[2:]), "diffusers needs even sides"
    for piece in interleave(context, images[:-1], image_slots or (), x):
        slots = piece[0, 0].numel() // TOKENS_PER_SLOT
        text.append(context.new_zeros(len(x), slots, context.shape[2]) if piece.ndim == 4 else piece)
        is_slot += [piece.ndim == 4] * text[-1].shape[1]
    out = twin(
        torch.cat([image.flatten(2).mT for image in images], 1).float(),
        timestep=timesteps.mul(1000).to(x.dtype).div(1000).float(),
        encoder_hidden_states=torch.cat(text[:-1], 1).float(),  # diffusers adds the target's rows itself
        img_mask=torch.tensor([is_slot] * len(x), device=x.device),
        img_shapes=[[(1, *image.shape[2:]) for image in images]] * len(x),
        kv_cache=_source().QwenImage21KVCache(len(twin.transformer_blocks)),
        kv_cache_mode="extract",
    )
    return out.sample[:, -x[0, 0].numel() :].mT.unflatten(2, x.shape[2:])
