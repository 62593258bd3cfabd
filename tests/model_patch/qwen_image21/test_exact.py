"""Mode exact on Qwen-Image 2.1: our block in ComfyUI's own loop."""

import pytest
import torch
from kernel_cases import ON_GPU
from models21 import with_seeded_lora21
from offloading import room_for
from sampling import HALF, NATIVE, moded, states
from sampling21 import BLOCKS, PROMPTS, model, sample, with_cache

from qwen_fast.model_patch.qwen_image21 import exact
from qwen_fast.model_patch.status import last_status


def assert_stocks_bits(stock, *job, **options):
    expected = [sample(stock, *job, **options) for _ in range(1 + ON_GPU)][-1]  # its first run may differ from repeats
    ours = moded(stock, "exact", strict=NATIVE)
    assert torch.equal(sample(ours, *job, **options), expected)
    assert last_status(ours)["blocks"]["stock"] == 0 < last_status(ours)["blocks"]["pack"]
    assert states(ours)["residual_gate"] == ("active" if NATIVE else "fallback")
    return ours


@pytest.mark.kernels
def test_with_native_kernels():
    ours = assert_stocks_bits(model(blocks=1, format="fp8", dtype=HALF), PROMPTS["text"])
    assert states(ours)["weight_upcast"] == "active"


@pytest.mark.parametrize("fused_mlp", [True, False])
@pytest.mark.parametrize("format", ["bf16", "fp8", "fp8_scaled", "int8_convrot"])
def test_every_format_with_a_lora(format, fused_mlp):
    ours = assert_stocks_bits(with_seeded_lora21(model(format=format, fused_mlp=fused_mlp)), batch=2)
    assert not (ON_GPU and format == "int8_convrot") or states(ours)["gemm_8bit"] == "active"


@pytest.mark.gpu
def test_the_first_run_after_loading_has_the_bits_of_stock_s_first():
    """In that, stock has not yet rounded a LoRA into fp8 weights."""
    sample(model())  # a process's first attention may take another back end
    stock, ours = (with_seeded_lora21(model(format="fp8")) for _ in range(2))
    assert torch.equal(sample(moded(ours, "exact", strict=True)), sample(stock))


@pytest.mark.parametrize("cache", [{"device": "off"}, {"device": "cpu"}, {"dtype": "int8"}], ids=str)
def test_the_cache_is_stock_s(cache):
    assert states(assert_stocks_bits(with_cache(model(), **cache)))["prefix_cache"] == "off"


@pytest.mark.gpu
@pytest.mark.parametrize("share", [1.0, 0.4])
def test_int8_at_full_width_resident_and_streamed(share):
    with room_for(share):
        ours = assert_stocks_bits(model(heads=32, format="int8_convrot"), {"references": [(512, 512)]})
    status = last_status(ours)
    assert status["features"]["gemm_8bit"] == {"state": "active", "calls": 6 * status["blocks"]["pack"]}


@pytest.mark.gpu
def test_an_int8_product_with_other_bits_is_left_to_stock(monkeypatch):
    product = exact.int8.stock_product
    monkeypatch.setattr(exact.int8, "stock_product", lambda *args: product(*args) * 1.01)
    monkeypatch.setattr(exact, "has_stocks_bits", exact.has_stocks_bits.__wrapped__)
    assert "gemm_8bit" not in states(assert_stocks_bits(model(format="int8_convrot")))


def test_hooks_run_in_exact_and_send_fast_to_stock():
    stock, calls = model(), []
    stock.set_model_patch(
        lambda args: calls.append(args["img"].shape[1]) or {"img": args["img"].neg_()}, "single_block"
    )
    assert_stocks_bits(stock)
    assert len(calls) == (2 + ON_GPU) * 6 * BLOCKS  # and so never on the first-use check's crop
    fast = moded(stock)
    assert torch.equal(sample(fast), sample(stock))
    assert last_status(fast)["blocks"] == {"pack": 0, "stock": 6 * BLOCKS}
    assert "single_block" in last_status(fast)["features"]["qk_norm_rope"]["reason"]


def test_a_block_with_other_bits_fails_the_first_use_check(monkeypatch):
    add = exact.ExactBlock._add
    monkeypatch.setattr(exact.ExactBlock, "_add", lambda self, x, update, *rest: add(self, x, update * 1.01, *rest))
    stock = model()
    ours = moded(stock, "exact")
    assert torch.equal(sample(ours), sample(stock))
    assert "bits that differ" in last_status(ours)["features"]["residual_gate"]["reason"]
