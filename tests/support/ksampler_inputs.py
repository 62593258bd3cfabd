"""KSampler's inputs for a narrow Qwen-Image."""

import torch
from sampling import CONTEXT


def random(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def inputs(**changes):
    return {
        "seed": 7,
        "steps": 3,
        "cfg": 2.5,
        "sampler_name": "euler",
        "scheduler": "simple",
        "positive": [[random(1, 1, 9, CONTEXT), {}]],
        "negative": [[random(2, 1, 6, CONTEXT), {}]],
        "latent_image": {"samples": random(3, 1, 16, 1, 8, 6)},
        "denoise": 1.0,
    } | changes
