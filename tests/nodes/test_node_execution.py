"""The nodes at work, on a narrow Qwen-Image under ComfyUI's own patcher and sampler."""

import json

import comfy.model_management
import comfy.utils
import nodes
import pytest
import torch
from ksampler_inputs import inputs, random
from sampling import CONTEXT

from qwen_fast.nodes.kernel_status import QwenKernelStatus
from qwen_fast.nodes.sampler import QwenFastSampler
from qwen_fast.nodes.speed_mode import QwenSpeedMode
from qwen_fast.tools.seeded import seeded_model

BLOCKS = 2


@pytest.fixture
def model():
    return seeded_model(BLOCKS, heads=2, context_dim=CONTEXT)


def in_mode(model, mode, **switches):
    return QwenSpeedMode.execute(model, mode, **switches)[0]


@torch.inference_mode()
def sample(model, **changes):
    return QwenFastSampler.execute(model, **inputs(**changes))


def status_of(output):
    (status,) = output.ui["qwen_fast"]
    return status


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"denoise": 0.5},
        {"denoise": 0.0},
        {"cfg": 1.0, "sampler_name": "dpmpp_2m", "scheduler": "beta"},
        {"sampler_name": "dpm_2_ancestral", "scheduler": "karras"},
        {"latent_image": {"samples": random(4, 1, 16, 1, 8, 6), "noise_mask": (random(5, 1, 1, 64, 48) > 0).float()}},
        {"latent_image": {"samples": random(6, 2, 16, 1, 8, 6), "batch_index": [3, 1]}},
        {"latent_image": {"samples": torch.zeros(1, 4, 8, 8), "downscale_ratio_spacial": 8}},
    ],
    ids=["plain", "denoise", "no-denoise", "cfg-1", "off-schedule", "noise-mask", "batch", "empty-4-channel"],
)
def test_the_sampler_in_exact_mode_equals_ksampler(model, changes):
    with torch.inference_mode():
        (stock,) = nodes.KSampler().sample(model, **inputs(**changes))
    torch.testing.assert_close(sample(in_mode(model, "exact"), **changes)[0], stock, atol=0, rtol=0)


def test_the_sampler_makes_a_plain_model_fast_and_reports_the_run(model):
    output = sample(model)
    status = status_of(output)
    assert json.loads(output[1]) == status
    assert (status["schema"], status["mode"], status["source"]) == (1, "fast", "this run")
    assert status["blocks"] == {"pack": 3 * 2 * BLOCKS, "stock": 0}


def test_the_sampler_claims_no_run_when_the_model_was_not_called(model):
    assert status_of(sample(model))["blocks"]["pack"] > 0
    status = status_of(sample(model, denoise=0.0))
    assert (status["verdict"], status["blocks"]["pack"]) == ("not sampled", 0)


def test_the_sampler_reports_progress(model, monkeypatch):
    progress = []
    monkeypatch.setattr(comfy.utils, "PROGRESS_THROTTLE_MIN_INTERVAL", 0)
    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", lambda done, total, *_, **__: progress.append((done, total)))
    sample(model)
    assert progress == [(1, 3), (2, 3), (3, 3)]


def test_the_sampler_can_be_cancelled(model):
    comfy.model_management.interrupt_current_processing()
    try:
        with pytest.raises(comfy.model_management.InterruptProcessingException):
            sample(model)
    finally:
        comfy.model_management.interrupt_current_processing(False)


def test_the_last_speed_mode_wins(model):
    status = status_of(sample(in_mode(in_mode(model, "fast"), "off")))
    assert (status["mode"], status["blocks"]["pack"]) == ("off", 0)


@pytest.mark.parametrize(
    ("switch", "feature"),
    [("fuse_text_qkv", "text_qkv"), ("native_kernels", "residual_gate"), ("cuda_graphs", "cuda_graph")],
)
def test_a_switch_turns_its_feature_off(model, switch, feature):
    status = status_of(sample(in_mode(model, "fast", **{switch: False})))
    assert status["features"][feature]["state"] == "off"


def test_the_status_node_says_what_it_describes(model):
    fast = in_mode(model, "fast")
    assert status_of(QwenKernelStatus.execute(fast))["source"] == "forecast"
    sampled = sample(fast.clone())
    assert status_of(QwenKernelStatus.execute(fast)) == status_of(sampled) | {"source": "previous run"}
    output = QwenKernelStatus.execute(fast, after=sampled[0])
    assert status_of(output)["source"] == "previous run"  # outside a prompt, nothing leads to a sampler
    assert "cannot be told" in status_of(output)["notes"][0]
    assert output.ui["text"] == [output[0]]
    assert all(feature in output[0] for feature in status_of(sampled)["features"])


def test_the_status_node_is_never_cached_and_keeps_the_history_valid_json():
    fingerprints = [QwenKernelStatus.fingerprint_inputs(model=None, after=None) for _ in range(2)]
    assert len({json.dumps(fingerprint, allow_nan=False) for fingerprint in fingerprints}) == 2
