"""Calls ComfyUI's own nodes, and writes the narrow seeded files that their loaders read."""

import functools
import importlib
from pathlib import Path
from unittest.mock import patch

import comfy.supported_models
import folder_paths
import torch
from comparing import DTYPE
from safetensors.torch import save_file
from sampling import CONTEXT, HEADS

from qwen_fast.tools.seeded import Recipe, seeded_lora, seeded_state_dict, write_vae_file
from qwen_fast.tools.seeded.weights import normal

EXTRAS = "cfg controlnet custom_sampler easycache flux hooks lora_debug model_advanced model_patch slg torch_compile"
WIDTH = Recipe(heads=HEADS).width
FILE_DTYPE = DTYPE.get("dtype", torch.bfloat16)


def outputs(name, /, **inputs):
    modules = map(importlib.import_module, ("nodes", *(f"comfy_extras.nodes_{extra}" for extra in EXTRAS.split())))
    kind = next(getattr(module, name) for module in modules if hasattr(module, name))
    return getattr(kind(), kind.FUNCTION)(**inputs)


def node(name, /, **inputs):
    return outputs(name, **inputs)[0]


def model_path(folder, name):
    path = Path(folder_paths.get_folder_paths(folder)[-1]) / f"{name}.safetensors"
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def saved(folder, name, tensors):
    """The name that loaders list the file under. A file that is there stays, since ComfyUI may have it mapped."""
    path = model_path(folder, name)
    if not path.exists():
        save_file(tensors, path)
    return path.name


@functools.cache
def lora_file(blocks=2, size=0.5, **options):
    name = f"lora_{abs(hash((blocks, size, *options.items())))}"
    return saved("loras", name, seeded_lora(blocks, HEADS, size=size, **options))


def with_lora(patcher, file=None, strength=1.0, loader="LoraLoaderModelOnly"):
    return node(loader, model=patcher, lora_name=file or lora_file(), strength_model=strength)


def picture(seed, width=64, height=48):
    """Coarse blocks of colour, which survive the VAE's downscaling."""
    blocks = normal("picture", (1, 3, 3, 4), seed).gt(0).float()
    return torch.nn.functional.interpolate(blocks, (height, width)).movedim(1, -1)


def left_half(width=64, height=48):
    return (torch.arange(width) < width // 2).float().expand(1, height, width)


@functools.cache
def vae():
    return node("VAELoader", vae_name=write_vae_file(model_path("vae", "narrow"), width=16).name)


def _linear(name, outputs, inputs, gain=1.0):
    weight = normal(name, (outputs, inputs), 0) * gain * inputs**-0.5
    return {f"{name}.weight": weight, f"{name}.bias": torch.zeros(outputs)}


def _typed(weights):
    return {name: tensor.to(FILE_DTYPE) for name, tensor in weights.items()}


@functools.cache
def instantx(inpainting=False):
    weights = seeded_state_dict(Recipe(1, HEADS, CONTEXT, seed=5))
    weights = {name: tensor for name, tensor in weights.items() if not name.startswith(("norm_out", "proj_out"))}
    weights |= _linear("controlnet_blocks.0", WIDTH, WIDTH, 0.3)
    weights |= _linear("controlnet_x_embedder", WIDTH, 68 if inpainting else 64, 8.0)
    shape = {"num_attention_heads": HEADS, "joint_attention_dim": CONTEXT}  # the loader assumes the full width
    with patch.object(comfy.supported_models.QwenImage, "unet_extra_config", shape):
        return node("ControlNetLoader", control_net_name=saved("controlnet", f"instantx_{inpainting}", _typed(weights)))


@functools.cache
def fun():
    blocks = seeded_state_dict(Recipe(5, HEADS, CONTEXT, seed=6))
    weights = {name.replace("transformer", "control"): w for name, w in blocks.items() if "transformer_blocks" in name}
    weights |= _linear("control_img_in", WIDTH, 132, 8.0) | _linear("control_blocks.0.before_proj", WIDTH, WIDTH)
    for index in range(5):
        weights |= _linear(f"control_blocks.{index}.after_proj", WIDTH, WIDTH, 0.3)
    return node("ControlNetLoader", control_net_name=saved("controlnet", "fun", _typed(weights)))


@functools.cache
def diffsynth():
    weights = _linear("img_in", WIDTH, 64)
    for block in ("controlnet_blocks.0", "controlnet_blocks.1"):
        weights |= {f"{block}.{norm}.weight": torch.ones(WIDTH) for norm in ("x_rms", "y_rms")}
        weights |= _linear(f"{block}.input_proj", WIDTH, WIDTH) | _linear(f"{block}.output_proj", WIDTH, WIDTH)
    home = importlib.import_module("comfy_extras.nodes_model_patch")
    narrowed = functools.partial(home.QwenImageBlockWiseControlNet, num_layers=2, dim=WIDTH)
    with patch.object(home, "QwenImageBlockWiseControlNet", narrowed):
        return node("ModelPatchLoader", name=saved("model_patches", "diffsynth", _typed(weights)))
