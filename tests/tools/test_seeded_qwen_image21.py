"""The stand-in for ComfyUI's Qwen-Image 2.1, held against diffusers and run under ComfyUI's sampler."""

import comfy.model_management
import nodes
import pytest
import torch
from comfy.patcher_extension import WrappersMP

from qwen_fast.tools.bench21 import command as bench
from qwen_fast.tools.seeded.qwen_image21 import sequence
from qwen_fast.tools.seeded.qwen_image21.lora import with_seeded_lora21
from qwen_fast.tools.seeded.qwen_image21.seeded import (
    model_arguments,
    seeded_conditioning21,
    seeded_latent21,
    seeded_model21,
)
from qwen_fast.tools.seeded.qwen_image21.twin import diffusers_twin, run_diffusers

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


def sample(patcher, steps=2, cfg=3.0):
    positive, negative = seeded_conditioning21(7, **EDIT), seeded_conditioning21(4, 1)
    latent = seeded_latent21(64, 32)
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


def test_a_reference_of_the_other_parity_shares_the_targets_centre_and_has_no_twin():
    reference, target = torch.zeros(1, 64, 3, 2), torch.zeros(1, 64, 4, 5)
    first, second = sequence.positions([reference, target]).split([6, 20])
    assert first.mean(0).tolist() == [0, -0.5, -1]
    assert second.mean(0).tolist() == [3, -0.5, -1]
    patcher = model(blocks=1)
    with pytest.raises(ValueError, match="multiples of 32"):
        run_diffusers(diffusers_twin(patcher), *arguments(patcher, {"references": [(64, 48)]}))


def test_each_hook_changes_the_output():
    patcher = model()
    plain = forward(patcher)

    def halve_rows(given):
        return {"img": given["img"] / 2}

    def halve_values(q, k, v, pe, attn_mask, extra_options):
        assert (q.shape, pe.shape, extra_options["img_slice"]) == ((2, 2, 43, 128), (1, 1, 43, 64, 2, 2), [19, 43])
        return {"v": v / 2}

    def replaced(replacement):
        return forward(patcher, patches_replace={"dit": {("single_block", 1): replacement}})

    for name, hook in [("post_input", halve_rows), ("single_block", halve_rows), ("attn1_patch", halve_values)]:
        assert error(forward(patcher, patches={name: [hook]}), plain) > 0.01, name
    assert error(replaced(lambda given, _: given), plain) > 0.01
    assert torch.equal(replaced(lambda given, more: more["original_block"](given)), plain)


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


def test_the_benchmark_compares_cached_steps_and_outlives_a_failing_row(on_gpu):
    rows = bench.report(["no such mode", "eager", "off"], ["edit"], blocks=1, heads=1, side=32, tokens=4, steps=1)
    failed, eager, off = rows
    assert "no mode" in failed["failed"]
    assert eager["error"] == 0
    assert off["error"] < (0.03 if on_gpu else 1e-4)
    assert off["blocks"] == {"pack": 0, "stock": 5}
    assert len(bench.speed_ups(rows)) == 1
