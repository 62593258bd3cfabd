"""What wraps the model from outside: samplers, guiders and step caches."""

from functools import partial

import comfy.model_management
import pytest
import torch
from comfy.samplers import sampler_object
from comfy_extras.nodes_custom_sampler import Guider_DualModel
from comparing import MODES, assert_differs, assert_matches, follow_stock, narrow
from sampling import NATIVE, assert_fast_path, moded, sample, text
from stock_nodes import left_half, node, outputs

from qwen_fast.model_patch.status import last_status
from qwen_fast.tools.seeded import seeded_latent


@pytest.fixture(scope="module")
def stock():
    return narrow()


@pytest.mark.parametrize("sampler", ["heun", "dpm_2", "dpmpp_2s_ancestral", "dpmpp_sde", "uni_pc"])
def test_samplers_that_leave_the_schedule_or_keep_outputs(stock, sampler):
    job = partial(sample, steps=3, cfg=5.0)
    follow_stock(stock, partial(job, sampler=sampler), unlike=job(stock))


def test_a_new_shift_gets_its_own_modulation(stock):
    """Each run has its own node: under dynamic VRAM, ComfyUI 0.30 loads the last model's sigmas into a new one."""
    unshifted = follow_stock(stock)
    for mode in MODES:
        ours = moded(stock, mode)
        assert_matches(mode, sample(ours), unshifted)
        shifted = sample(node("ModelSamplingAuraFlow", model=ours, shift=12.0))
        assert_fast_path(ours)
        assert_matches(mode, shifted, sample(node("ModelSamplingAuraFlow", model=stock, shift=12.0)))
        assert_differs(shifted, unshifted)


def test_cfg_norm(stock):
    follow_stock(node("CFGNorm", model=stock, strength=0.8), unlike=sample(stock))


def custom(patcher, sigmas, latent, noise):
    guider = node("CFGGuider", model=patcher, positive=text(), negative=text(6, seed=1), cfg=3.0)
    sampler = node("KSamplerSelect", sampler_name="euler")
    return node(
        "SamplerCustomAdvanced", noise=noise, guider=guider, sampler=sampler, sigmas=sigmas, latent_image=latent
    )


def test_sampler_custom_advanced_with_split_sigmas_and_an_inpaint_mask(stock):
    sigmas = node("BasicScheduler", model=stock, scheduler="simple", steps=6, denoise=1.0)
    halves = outputs("SplitSigmas", sigmas=sigmas, step=3)
    start = seeded_latent(64, 48)

    def run(patcher, masked=True):
        latent = node("SetLatentNoiseMask", samples=start, mask=left_half()) if masked else start
        latent = custom(patcher, halves[0], latent, node("RandomNoise", noise_seed=1))
        return custom(patcher, halves[1], latent, node("DisableNoise"))["samples"]

    follow_stock(stock, run, unlike=run(stock, masked=False))


@pytest.mark.parametrize("before", [True, False], ids=["before speed mode", "after"])
@pytest.mark.parametrize("cache", ["EasyCacheNode", "LazyCacheNode"])
def test_step_caches_skip_the_same_steps(stock, cache, before):
    """The threshold is out of reach, so that rounding cannot decide which steps are skipped."""
    run = partial(sample, steps=8, batch=2)

    def cached(patcher):
        return node(cache, model=patcher, reuse_threshold=1e6, start_percent=0.0, end_percent=0.8, verbose=False)

    off = moded(cached(stock), "off")
    expected, calls = run(off), last_status(off)["blocks"]["stock"]
    assert calls < 8 * 2 * 2
    assert torch.equal(run(cached(stock)), expected)
    assert_differs(expected, run(stock))
    for mode in MODES:
        ours = moded(cached(stock), mode) if before else cached(moded(stock, mode))
        assert_matches(mode, run(ours), expected)
        assert_fast_path(ours)
        assert last_status(ours)["blocks"]["pack"] == calls


@pytest.mark.parametrize("call", [1, 4, 9], ids=["first-use check", "first step", "later step"])
@pytest.mark.parametrize("fault", [comfy.model_management.InterruptProcessingException, torch.OutOfMemoryError])
def test_a_run_that_stops_inside_a_block_leaves_the_next_image_clean(fault, call):
    calls = []

    def override(attend, *args, **kwargs):
        calls.append(None)
        if len(calls) == call:
            raise fault
        return attend(*args, **kwargs)

    stock = narrow()
    expected, ours = sample(stock), moded(stock, "exact")
    ours.model_options["transformer_options"]["optimized_attention_override"] = override
    with pytest.raises(fault):
        sample(ours, text(seed=5))
    assert torch.equal(sample(ours), expected)
    assert_fast_path(ours)


def test_a_guider_s_second_model_is_counted_as_stock(stock):
    ours, latent = moded(stock), seeded_latent(64, 48)["samples"]
    guider = Guider_DualModel(ours, narrow())
    guider.set_conds(text(), text(6, seed=1))
    guider.set_cfg(3.0)
    guider.sample(torch.ones_like(latent), latent, sampler_object("euler"), torch.tensor([1, 0.6, 0.3, 0]), seed=1)
    assert last_status(ours)["blocks"] == {"pack": 6, "stock": 6}
    assert not NATIVE or "second model" in last_status(ours)["features"]["residual_gate"]["reason"]
