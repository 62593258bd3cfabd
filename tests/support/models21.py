"""Narrow seeded Qwen-Image 2.1 models, their LoRAs, and the CONDITIONING and LATENT to sample them with.

They are ComfyUI's own classes where it has them, and `stand_in21` elsewhere. `source` is the module that is in use.
"""

import importlib
import importlib.util
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import comfy.lora
import comfy.model_detection
import comfy.model_management
import comfy.sd
import pytest
import stand_in21
import torch
from comfy.ldm.modules import attention

from qwen_fast.tools.recipe21 import ATTENTION, CHANNELS, GATE_UP, MLP, PIXELS_PER_TOKEN, Recipe21, halves
from qwen_fast.tools.seeded.formats import FP8
from qwen_fast.tools.seeded.lora import factors
from qwen_fast.tools.seeded.qwen_image21.weights import stored_weights
from qwen_fast.tools.seeded.weights import normal

NARROW_CONTEXT = 64
HOST_HAS_21 = importlib.util.find_spec("comfy.ldm.qwen_image21") is not None
needs_host_21 = pytest.mark.skipif(not HOST_HAS_21, reason="needs a ComfyUI that has Qwen-Image 2.1 in COMFYUI_PATH")
source = importlib.import_module("comfy.ldm.qwen_image21.model") if HOST_HAS_21 else stand_in21

# These two add a boolean mask to the scores, which hides nothing. The first is ComfyUI's choice on a CPU.
if attention.optimized_attention in (attention.attention_sub_quad, attention.attention_split):
    source.optimized_attention = stand_in21.optimized_attention = attention.attention_pytorch


def seeded_model21(
    blocks=2,
    heads=2,
    context_dim=NARROW_CONTEXT,
    fused_mlp=True,
    format="bf16",
    dtype=None,
    seed=0,
    disable_dynamic=False,
):
    """A new ModelPatcher. `dtype` is what it computes in; ComfyUI's choice is bf16 on a recent card, fp32 on a CPU."""
    return load(
        Recipe21(blocks, heads, context_dim, format, seed=seed, fused_mlp=fused_mlp),
        dtype,
        disable_dynamic=disable_dynamic,
    )


def load(recipe, dtype=None, stand_in=not HOST_HAS_21, *, disable_dynamic=False):
    weights = stored_weights(recipe, dtype or torch.bfloat16)
    options = {"dtype": FP8 if recipe.format == "fp8" else dtype}
    with loading21(recipe, dtype, stand_in):
        patcher = comfy.sd.load_diffusion_model_state_dict(weights, options, disable_dynamic=disable_dynamic)
    patcher.cached_patcher_init, patcher.model.recipe = (load, (recipe, dtype, stand_in)), recipe
    return patcher


@contextmanager
def loading21(recipe, dtype, stand_in=not HOST_HAS_21):
    """ComfyUI's loader takes no compute dtype, and detects only the models that it has."""
    with ExitStack() as patches:
        if dtype is not None:
            cast = {"unet_manual_cast": lambda stored, *_: None if stored == dtype else dtype}
            patches.enter_context(patch.multiple(comfy.model_management, **cast))
        if stand_in:
            config = stand_in21.Config(recipe)
            found = {
                "detect_unet_config": lambda *_, **__: {},
                "model_config_from_unet_config": lambda *_, **__: config,
            }
            patches.enter_context(patch.multiple(comfy.model_detection, **found))
        yield


def with_seeded_lora21(patcher, strength=1.0, *, targets=ATTENTION + MLP, rank=8, size=0.1, seed=0):
    """A clone with a LoRA on each layer that `targets` names, by its name within a block or, outside, its whole name.

    On a fused MLP `img_mlp.gate_layer` and `img_mlp.proj` patch halves of `img_mlp.gate_up`, which is a target too.
    At strength 1 the change is `size` times as large as a plain weight.
    """
    layers, keys = patcher.model.recipe.layers(), comfy.lora.model_lora_keys_unet(patcher.model, {})
    for whole in [layer for layer in layers if layer.kind == GATE_UP]:
        layers += halves(whole)
        for index, half in enumerate(halves(whole) if isinstance(patcher.model, stand_in21.QwenImage21) else ()):
            keys[_lora_name(half)] = keys[_lora_name(whole)], (0, index * half.outputs, half.outputs)
    assert set(targets) <= {layer.kind for layer in layers}
    chosen = [layer for layer in layers if layer.kind in targets]
    tensors = {
        f"{_lora_name(layer)}.{suffix}": (spread * normal(f"{layer.name}.{suffix}", shape, seed)).bfloat16()
        for layer in chosen
        for suffix, (shape, spread) in factors("peft", layer, rank, size).items()
    }
    clone = patcher.clone()
    assert len(clone.add_patches(comfy.lora.load_lora(tensors, keys), strength)) == len(chosen)
    return clone


def _lora_name(layer):
    """Trainers know only the halves of `gate_up`, so the whole goes by ComfyUI's own name for it."""
    return f"{'diffusion_model' if layer.kind == GATE_UP else 'transformer'}.{layer.name}"


def seeded_conditioning21(tokens=16, seed=0, *, context_dim=NARROW_CONTEXT, references=(), slots=None):
    """`references` gives each one's width and height in pixels, and `slots` the text row that it goes in front of.

    By default the references are spread evenly through the text.
    """
    extras = {"pooled_output": None}
    if references:
        evenly = (tokens * (index + 1) // (len(references) + 1) for index in range(len(references)))
        extras["image_slots"] = list(evenly if slots is None else slots)
        extras["reference_latents"] = [
            normal(f"reference {index}", _latent_shape(*size), seed) for index, size in enumerate(references)
        ]
    return [[normal("text", (1, tokens, context_dim), seed), extras]]


def seeded_latent21(width, height, seed=0, *, batch=1):
    """A LATENT for a picture of that size in pixels."""
    return {"samples": normal("latent", _latent_shape(width, height, batch), seed)}


def model_arguments(latent, conditioning, timestep, device, dtype):
    """`x, timesteps, context, ref_latents, image_slots`, as a sampler hands them to the network."""
    (text, extras), batch = conditioning[0], len(latent["samples"])
    context, *references = (
        tensor.to(device, dtype).repeat_interleave(batch, 0) for tensor in (text, *extras.get("reference_latents", ()))
    )
    timesteps = torch.full((batch,), timestep, device=device)
    return latent["samples"].to(device, dtype), timesteps, context, references, extras.get("image_slots", [])


def _latent_shape(width, height, batch=1):
    return batch, CHANNELS, height // PIXELS_PER_TOKEN, width // PIXELS_PER_TOKEN
