"""The 2.1 network that the tests use, held against diffusers, and the stand-in held against ComfyUI's own."""

import comfy.model_management
import nodes
import pytest
import torch
from comfy.patcher_extension import WrappersMP
from diffusers21 import diffusers_twin, run_diffusers
from models21 import (
    HOST_HAS_21,
    NARROW_CONTEXT,
    load,
    model_arguments,
    needs_host_21,
    seeded_conditioning21,
    seeded_latent21,
    seeded_model21,
    with_seeded_lora21,
)

from qwen_fast.tools.recipe21 import Recipe21

PROMPTS = {
    "text": {},
    "one reference": {"references": [(32, 96)]},
    "two references": {"references": [(64, 32), (32, 32)]},
    "adjacent references first": {"references": [(64, 32), (32, 32)], "slots": [0, 0]},
    "a reference without a slot": {"references": [(64, 32), (32, 32)], "slots": [2]},
}
EDIT = PROMPTS["two references"]


@pytest.fixture(autouse=True)
def _inference():
    with torch.inference_mode():
        yield


def model(**options):
    return seeded_model21(**{"dtype": torch.float32} | options)


def arguments(patcher, prompt=EDIT, size=(96, 64)):
    latent, text = seeded_latent21(*size, batch=2), seeded_conditioning21(7, **prompt)
    x, timesteps, *rest = model_arguments(latent, text, 0.7, patcher.load_device, patcher.model.get_dtype_inference())
    timesteps[1] = 0.2
    return x, timesteps, *rest


def forward(patcher, prompt=EDIT, **options):
    comfy.model_management.load_models_gpu([patcher])
    return patcher.model.diffusion_model(*arguments(patcher, prompt), options)


def sample(patcher, steps=2, cfg=3.0, batch=1, prompt=EDIT):
    positive, negative = seeded_conditioning21(7, **prompt), seeded_conditioning21(4, 1)
    latent = seeded_latent21(64, 32, batch=batch)
    return nodes.common_ksampler(patcher, 1, steps, cfg, "euler", "simple", positive, negative, latent)[0]["samples"]


def error(output, expected):
    assert output.shape == expected.shape
    return float((output.float() - expected).norm() / expected.norm())


def error_against_diffusers(patcher, prompt=EDIT):
    return error(forward(patcher, prompt), run_diffusers(diffusers_twin(patcher), *arguments(patcher, prompt)))


@pytest.mark.parametrize("fused_mlp", [True, False])
@pytest.mark.parametrize("prompt", PROMPTS)
def test_it_matches_diffusers(prompt, fused_mlp):
    assert error_against_diffusers(model(fused_mlp=fused_mlp), PROMPTS[prompt]) < 1e-4


@pytest.mark.parametrize(
    ("format", "dtype", "limit"),
    [
        ("bf16", torch.bfloat16, 0.02),
        ("bf16", torch.float16, 0.003),
        ("fp8", torch.float32, 0.1),
        ("fp8_scaled", torch.float32, 0.1),
        ("int8_convrot", torch.float32, 0.03),
    ],
)
def test_other_precisions_stay_near_diffusers(format, dtype, limit):
    assert 1e-4 < error_against_diffusers(model(blocks=1, format=format, dtype=dtype)) < limit


def test_a_lora_on_one_half_of_gate_up_equals_one_on_the_separate_layer():
    plain = forward(model())
    fused, apart = (with_seeded_lora21(model(fused_mlp=f), targets=["img_mlp.proj"], size=1) for f in (True, False))
    (patch,) = fused.patches["diffusion_model.transformer_blocks.0.img_mlp.gate_up.weight"]
    assert patch[3] == (0, 768, 768)
    assert error(forward(fused), forward(apart)) < 1e-5
    assert error(forward(fused), plain) > 0.01
    assert error_against_diffusers(fused) < 1e-4


def test_the_classes_are_comfyui_s_own_where_it_has_them():
    network = model(blocks=1).model.diffusion_model
    assert type(network).__module__ == ("comfy.ldm.qwen_image21.model" if HOST_HAS_21 else "stand_in21")


@needs_host_21
@pytest.mark.parametrize("cache", ["auto", "off"])
@pytest.mark.parametrize(("format", "fused_mlp"), [("bf16", False), ("int8_convrot", True)])
def test_the_stand_in_has_the_bits_of_comfyui_s_own(format, fused_mlp, cache):
    """Both get the same inputs, as the stand-in leaves out the VAE's means and deviations."""

    def outputs(stand_in):
        recipe, found = Recipe21(2, 2, NARROW_CONTEXT, format, fused_mlp=fused_mlp), []
        patcher = load(recipe, torch.bfloat16, stand_in)
        patcher.model_options["transformer_options"]["qwen_image21_cache"] = {"device": cache}
        prompt = {"references": [(48, 32), (32, 80)]}
        inputs = arguments(patcher, prompt)

        def on_those_inputs(executor, *args, **more):
            found.append(executor(*inputs, args[-1], **more))
            return torch.zeros_like(args[0])

        patcher.add_wrapper(WrappersMP.DIFFUSION_MODEL, on_those_inputs)
        sample(patcher, cfg=1.0, batch=2, prompt=prompt)
        return torch.stack(found)

    outputs(stand_in=False)  # on Hopper, a process's first attention call differs from its repeats
    assert torch.equal(outputs(stand_in=True), outputs(stand_in=False))


def test_ksampler_hands_it_references_and_slots_and_allows_a_cache_for_the_run():
    patcher, calls = model(), []
    network, twin = patcher.model.diffusion_model, diffusers_twin(patcher)

    def through_diffusers(executor, x, timesteps, context, references, slots, options, **more):
        calls.append((len(references or ()), slots, network.prefix_cache_enabled))
        return run_diffusers(twin, x, timesteps, context, references, slots)

    wrapped = patcher.clone()
    wrapped.add_wrapper(WrappersMP.DIFFUSION_MODEL, through_diffusers)
    assert error(sample(patcher), sample(wrapped)) < 1e-4
    assert sorted(calls) == [(0, None, True)] * 2 + [(2, [2, 4], True)] * 2
    assert not network.prefix_cache_enabled
