"""Mode 8bit takes comfy-kitchen's int8 attention for 2.1, on the cards where that is faster."""

import comfy_kitchen
import pytest
import torch
from kernel_cases import ON_GPU, error
from models21 import source
from sampling import HALF, assert_fast_path, moded
from sampling21 import PROMPTS, model, sample
from torch.nn.functional import scaled_dot_product_attention

from qwen_fast.kernels import backend
from qwen_fast.kernels.cards import Card
from qwen_fast.model_patch.status import last_status

RTX_40, A100 = Card((8, 9), 4), Card((8, 0), 4)


@pytest.fixture
def row(monkeypatch):
    """Samples on that card with that kernel, and gives the status's row."""

    def run(kernel, card=RTX_40, mode="8bit"):
        monkeypatch.setattr(backend, "card", lambda device: card)
        monkeypatch.setattr(comfy_kitchen, "int8_attention", kernel, raising=False)
        monkeypatch.setattr(comfy_kitchen, "int8_attention_is_available", lambda device: bool(kernel), raising=False)
        ours = moded(model(1, format="int8_convrot", dtype=HALF), mode, strict=True)
        sample(ours, PROMPTS["text"], tokens=4)
        assert_fast_path(ours)
        return last_status(ours)["features"].get("attention_8bit")

    return run


@pytest.mark.kernels
def test_it_runs_on_a_geforce_under_the_first_use_check(row):
    assert row(scaled_dot_product_attention) == {"state": "active", "calls": 3}
    wrong = row(lambda q, k, v: scaled_dot_product_attention(q, k, v.flip(2)))
    assert (wrong["state"], "first-use check" in wrong["reason"]) == ("off", True)


@pytest.mark.gpu
def test_it_is_no_fallback_to_do_without(monkeypatch, row):
    assert row(scaled_dot_product_attention, mode="fast") is None
    assert row(scaled_dot_product_attention, A100) is None
    assert row(None)["state"] == "off"
    stock = source.optimized_attention
    monkeypatch.setattr(source, "optimized_attention", lambda *args, **kwargs: stock(*args, **kwargs))  # as by a flag
    assert "you chose" in row(scaled_dot_product_attention)["reason"]


@pytest.mark.gpu
@pytest.mark.skipif(not (ON_GPU and hasattr(comfy_kitchen, "int8_attention")), reason="needs comfy-kitchen 0.2.30")
def test_comfy_kitchen_s_kernel_adds_little_error(monkeypatch):
    monkeypatch.setattr(backend, "card", lambda device: RTX_40)
    stock, prompt = model(format="int8_convrot"), {"references": [(512, 512)]}
    truth, alone = sample(model(dtype=torch.float32), prompt), sample(moded(stock), prompt)
    ours = moded(stock, "8bit", strict=True)
    errors = error(sample(ours, prompt), truth), error(alone, truth)
    print("error {:.4f}, and {:.4f} without".format(*errors))
    assert errors[0] <= 1.5 * errors[1]
    assert last_status(ours)["features"]["attention_8bit"] == {"state": "active", "calls": 18}
