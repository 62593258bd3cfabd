"""8-bit copies are bounded in number and by free RAM. Planning them needs no card, only the facts of one."""

import gc
import weakref

import comfy.model_management
import comfy.sd
import comfy.utils
import pytest
import torch
from kernel_cases import error
from sampling import HEADS, assert_fast_path, before_each_pass, moded, model, sample, states

from qwen_fast.kernels.cards import Card
from qwen_fast.model_patch.host import memory
from qwen_fast.model_patch.linear.decision import NO_RAM
from qwen_fast.model_patch.linear.plan import plan_for
from qwen_fast.model_patch.linear.policy import Policy
from qwen_fast.model_patch.qwen_image import QwenImage
from qwen_fast.model_patch.status import last_status
from qwen_fast.tools.seeded import seeded_lora


def with_lokr(patcher, strength=1.0):
    return comfy.sd.load_lora_for_models(patcher, None, seeded_lora(1, HEADS, style="lokr"), strength, 0)[0]


def plan(patcher):
    policy = Policy("8bit", True, patcher.model.get_dtype_inference(), Card((8, 9), 128), None)
    return plan_for(patcher, patcher, policy, QwenImage.roles)


def test_two_sets_live_however_many_models_are_cached():
    stock = model(1, format="fp8")
    cached = [with_lokr(stock, strength) for strength in (0.2, 0.4, 0.6, 0.8)]
    sets = [weakref.ref(plan(patcher).copies) for patcher in (*cached[:3], cached[1], cached[3])]
    assert [copies() is not None for copies in sets] == [False, True, False, True, True]


@pytest.mark.gpu
def test_a_dropped_set_gives_back_its_memory_after_it_has_been_loaded():
    stock, layers = model(1, format="fp8"), []
    cached = [moded(with_lokr(stock, strength), "8bit") for strength in (0.2, 0.4, 0.6, 0.8)]
    for patcher in cached:
        sample(patcher)
        loaded = (other.model for other in memory.loaded_patchers(stock.load_device))
        layers.append(weakref.ref(next(found for found in loaded if isinstance(found, torch.nn.ModuleList))[0].weight))
        del loaded
    gc.collect()
    assert [layer() is not None for layer in layers] == [False, False, True, True]


def test_without_the_ram_no_copy_is_made_until_there_is(monkeypatch):
    tuned = with_lokr(model(1, format="fp8"))
    with monkeypatch.context() as short:
        short.setattr(memory, "free_ram", lambda: 2**20)
        made = plan(tuned)
    assert made.copies is None
    assert made.decisions["transformer_blocks.0.attn.to_q"].why_16_bit == NO_RAM
    assert plan(tuned).copies


@pytest.mark.gpu
def test_without_the_ram_the_result_is_fast_s_and_the_status_says_so(monkeypatch):
    monkeypatch.setattr(memory, "free_ram", lambda: 2**20)
    stock = model()
    ours = moded(stock, "8bit")
    assert torch.equal(sample(moded(stock)), sample(ours))
    assert_fast_path(ours)
    assert states(ours)["gemm_8bit"] == "fallback"
    assert "RAM" in last_status(ours)["features"]["gemm_8bit"]["reason"]


@pytest.mark.gpu
@pytest.mark.parametrize("passes_with_it", [([0], [1]), ([0],)])
def test_a_copy_is_not_used_while_its_layer_has_a_weight_function(passes_with_it):
    stock, job = model(1), {"cfg": 3.0}
    plain, layer = sample(stock, **job), stock.model.diffusion_model.transformer_blocks[0].img_mlp.net[0].proj
    ours = moded(stock, "8bit")
    rounding = error(sample(ours, **job), plain)

    def switch(passes):
        layer.weight_function = [lambda weight: 4 * weight] if passes in passes_with_it else []

    before_each_pass(stock, switch)
    ours, expected = moded(stock, "8bit"), sample(stock, **job)
    assert error(plain, expected) > 4 * rounding
    assert error(sample(ours, **job), expected) < error(plain, expected) / 4
    assert_fast_path(ours, graphs=False)
    assert states(ours)["gemm_8bit"] == "fallback"


@pytest.mark.parametrize(("limit", "expected"), [("1000", 400), ("max", None)])
def test_a_container_s_limit_counts(tmp_path, monkeypatch, limit, expected):
    for name, text in {
        "memory.max": limit,
        "memory.current": "700",
        "memory.stat": "anon 5\ninactive_file 100",
    }.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "CONTROL_GROUPS", [(tmp_path, *memory.CONTROL_GROUPS[0][1:])])
    assert memory.free_ram() == expected if expected else memory.free_ram() > 2**20


def test_converting_shows_progress_and_can_be_cancelled(monkeypatch):
    tuned, shown = with_lokr(model(1, format="fp8")), []

    def cancel_at_the_third(bar, steps):
        shown.append(bar.total)
        comfy.model_management.interrupt_current_processing(len(shown) == 3)

    monkeypatch.setattr(comfy.utils.ProgressBar, "update", cancel_at_the_third)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        plan(tuned)
    assert shown == [12] * 3
    assert len(plan(tuned).copies.layers) == 12
