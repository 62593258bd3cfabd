"""Samples narrow seeded Qwen-Image 2.1 models through ComfyUI's own KSampler."""

import nodes
import torch
from comfy.patcher_extension import WrappersMP
from kernel_cases import ON_GPU
from models21 import seeded_conditioning21, seeded_latent21, seeded_model21

PROMPTS = {
    "text": {},
    "one reference": {"references": [(32, 96)]},
    "two references": {"references": [(64, 32), (32, 32)]},
}
EDIT = PROMPTS["two references"]
BLOCKS = 3


def model(blocks=BLOCKS, **options):
    return seeded_model21(blocks, **{"dtype": torch.bfloat16 if ON_GPU else torch.float32} | options)


def sample(patcher, prompt=EDIT, text_seed=0, seed=1, batch=1, tokens=7):
    positive, negative = seeded_conditioning21(tokens, text_seed, **prompt), seeded_conditioning21(4, 99, **prompt)
    latent = seeded_latent21(96, 64, batch=batch)
    return nodes.common_ksampler(patcher, seed, 3, 3.0, "euler", "simple", positive, negative, latent)[0]["samples"]


def watched(patcher, watch):
    """A clone that calls `watch(arguments, output)` after each forward."""

    def wrapper(executor, *args, **kwargs):
        output = executor(*args, **kwargs)
        watch(args, output)
        return output

    clone = patcher.clone()
    clone.add_wrapper(WrappersMP.DIFFUSION_MODEL, wrapper)
    return clone


def with_cache(patcher, **options):
    clone = patcher.clone()
    clone.model_options["transformer_options"]["qwen_image21_cache"] = options
    return clone
