"""Samples narrow seeded models through ComfyUI's own KSampler, for the tests of model_patch."""

import nodes
import torch
from kernel_cases import INTERPRETED, ON_GPU

from qwen_fast.model_patch.attach import with_settings
from qwen_fast.model_patch.settings import Settings
from qwen_fast.model_patch.status import last_status
from qwen_fast.tools.seeded import seeded_conditioning, seeded_latent, seeded_model

NATIVE = ON_GPU or INTERPRETED
CONTEXT = 64
HEADS = 4 if ON_GPU else 2
HALF = torch.float16 if INTERPRETED else torch.bfloat16  # the interpreter cannot round to bf16
BRIEF = {"size": (48, 32), "steps": 3, "cfg": 1.0}  # a job that the interpreter does in seconds
KERNELS = ("norm_modulate", "qk_norm_rope", "residual_gate")


@torch.inference_mode()
def model(blocks=2, **options):
    options.setdefault("dtype", HALF)
    return seeded_model(blocks, HEADS, context_dim=CONTEXT, **options)


def text(tokens=9, seed=0, **options):
    return seeded_conditioning(tokens, seed, context_dim=CONTEXT, **options)


def moded(patcher, mode="fast", **switches):
    return with_settings(patcher, Settings(mode, **switches))


@torch.inference_mode()
def sample(
    patcher,
    positive=None,
    negative=None,
    *,
    size=(64, 48),
    batch=1,
    frames=1,
    steps=3,
    cfg=3.0,
    seed=1,
    sampler="euler",
):
    latent = seeded_latent(*size, batch=batch, frames=frames)
    positive, negative = positive or text(), negative or text(6, seed=1)
    return nodes.common_ksampler(patcher, seed, steps, cfg, sampler, "simple", positive, negative, latent)[0]["samples"]


def before_each_pass(patcher, action):
    def wrapper(apply_model, call):
        action(call["cond_or_uncond"])
        return apply_model(call["input"], call["timestep"], **call["c"])

    patcher.set_model_unet_function_wrapper(wrapper)


def states(patcher):
    return {name: feature["state"] for name, feature in last_status(patcher)["features"].items()}


def assert_fast_path(patcher, graphs=True):
    """Every block was ours, on native kernels and graphs where there is a card or the interpreter."""
    status = last_status(patcher)
    assert status["blocks"]["pack"] > 0, status
    assert status["blocks"]["stock"] == 0, status
    assert all(states(patcher)[name] == ("active" if NATIVE else "fallback") for name in KERNELS), status
    if NATIVE and graphs:
        assert states(patcher)["cuda_graph"] == "active", status
        assert status["graphs"]["replays"] > 0, status
