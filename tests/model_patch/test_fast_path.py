"""Whole samples on native kernels and replayed graphs. Without a card, these are the tests that reach them."""

import comfy.sd
import nodes
import pytest
import torch
from kernel_cases import DEVICE, error
from models21 import seeded_conditioning21, seeded_latent21, seeded_model21
from sampling import BRIEF, HALF, HEADS, assert_fast_path, moded, model, sample, states, text

from qwen_fast.kernels import backend
from qwen_fast.kernels.cards import Card
from qwen_fast.model_patch.qwen_image import block, runner
from qwen_fast.model_patch.runtime.state import find_state
from qwen_fast.model_patch.status import last_status
from qwen_fast.tools.seeded import seeded_lora

pytestmark = pytest.mark.kernels


def assert_native(patcher, *features):
    assert_fast_path(patcher)
    assert {name: states(patcher).get(name) for name in features} == dict.fromkeys(features, "active")


def measured(result, truth):
    found = error(result, truth)
    print(f"error {found:.4f}")
    return found


@pytest.mark.parametrize(("file", "features"), [("bf16", ()), ("fp8", ("weight_upcast", "text_linear"))])
def test_fast_is_as_precise_as_stock(file, features):
    truth = sample(model(1, format=file, dtype=torch.float32), **BRIEF)
    stock = model(1, format=file)
    ours = moded(stock)
    assert measured(sample(ours, **BRIEF), truth) <= 1.1 * measured(sample(stock, **BRIEF), truth)
    assert_native(ours, "text_qkv", "modulation", *features)


@pytest.mark.parametrize(("file", "bound"), [("bf16", 0.007), ("fp8", 0.005), ("int8_convrot", 0.004)])
def test_8bit_stays_near_fp32_on_the_same_weights(file, bound):
    truth = sample(model(1, format="bf16" if file == "int8_convrot" else file, dtype=torch.float32), **BRIEF)
    ours = moded(model(1, format=file), "8bit")
    assert measured(sample(ours, **BRIEF), truth) <= bound
    assert_native(ours, "gemm_8bit", "quantize", "text_qkv")


@pytest.mark.skipif(not backend.card(DEVICE).fp8, reason="needs sm_89 or newer")
def test_8bit_takes_the_other_product_on_another_class_of_card(monkeypatch):
    takes_fp8 = backend.card(DEVICE).kind.product == "fp8"
    monkeypatch.setattr(backend, "card", lambda device: Card((8, 6) if takes_fp8 else (10, 0), 4))
    truth, ours = sample(model(1, dtype=torch.float32), **BRIEF), moded(model(1), "8bit")
    assert measured(sample(ours, **BRIEF), truth) <= (0.0035 if takes_fp8 else 0.007)
    assert_native(ours, "gemm_8bit", "quantize")


def test_padded_text_lets_a_new_prompt_replay_and_changes_no_bit():
    ours = moded(model(1))
    sample(ours, text(12), **BRIEF)
    result = sample(ours, text(5, seed=2), **BRIEF)
    assert last_status(ours)["graphs"] == {"captures": 0, "replays": BRIEF["steps"]}
    assert torch.equal(result, sample(moded(model(1), cuda_graphs=False), text(5, seed=2), **BRIEF))


def test_a_graph_never_replays_a_sibling_s_weights():
    stock = model(1)
    tuned = comfy.sd.load_lora_for_models(stock, None, seeded_lora(1, HEADS, size=0.5), 1.0, 0)[0]
    expected, ours = sample(tuned, **BRIEF), moded(tuned)
    plain = sample(moded(stock), **BRIEF)
    assert measured(sample(ours, **BRIEF), expected) < measured(plain, expected) / 10
    assert_native(ours)


@pytest.mark.parametrize("mode", ["fast", "8bit"])
def test_qwen_image_21(mode):
    def sample21(patcher):
        prompt, latent = seeded_conditioning21(5, 0, references=[(32, 32)]), seeded_latent21(64, 32)
        return nodes.common_ksampler(patcher, 1, 3, 1.0, "euler", "simple", prompt, prompt, latent)[0]["samples"]

    truth, stock = sample21(seeded_model21(1, dtype=torch.float32)), seeded_model21(1, dtype=HALF)
    bound = 1.1 * measured(sample21(stock), truth) + (0.005 if mode == "8bit" else 0)
    ours = moded(stock, mode)
    assert measured(sample21(ours), truth) <= bound
    assert_native(ours, "swiglu", "prefix_cache", *["gemm_8bit"] * (mode == "8bit"))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["fast", "8bit"])
def test_a_large_job_goes_through_the_mlp_in_pieces(monkeypatch, mode):
    monkeypatch.setattr(runner, "MAX_ROWS", 100)  # a block that is being timed goes whole
    job = {"size": (512, 400), "batch": 2, "cfg": 1.0}
    whole, ours = moded(model(3, format="fp8"), mode), moded(model(3, format="fp8"), mode)
    expected = sample(whole, **job)
    monkeypatch.setattr(block, "MAX_MLP_ROWS", 1000)
    monkeypatch.setattr(block, "PIECE_ROWS", 300)
    assert error(sample(ours, **job), expected) < 0.01
    assert_native(ours)
    assert find_state(ours.model.diffusion_model).arena.size < find_state(whole.model.diffusion_model).arena.size
