"""Every file format, with and without a LoRA, in every mode."""

import comfy.sd
import pytest
import torch
from kernel_cases import error
from sampling import HEADS, NATIVE, assert_fast_path, moded, model, sample, states

from qwen_fast.model_patch.host.patchers import patched_weight
from qwen_fast.model_patch.status import last_status
from qwen_fast.tools.seeded import ATTENTION, MLP, MODULATION, seeded_lora

FILES = {
    "bf16": {},
    "fp8": {"format": "fp8"},
    "fp8_scaled": {"format": "fp8_scaled"},
    "fp8_mixed": {"format": "fp8_mixed"},
    "int8_convrot": {"format": "int8_convrot"},
    "as fp8_e4m3fn": {"weight_dtype": "fp8_e4m3fn"},
    "as fp8_e4m3fn_fast": {"weight_dtype": "fp8_e4m3fn_fast"},
    "as fp8_e5m2": {"weight_dtype": "fp8_e5m2"},
}
every_file = pytest.mark.parametrize("file", FILES)
with_and_without_lora = pytest.mark.parametrize("lora", [False, True], ids=["plain", "lora"])


def load(lora, **options):
    patcher = model(3, **options)
    if not lora:
        return patcher
    weights = seeded_lora(3, HEADS, targets=ATTENTION + MLP + MODULATION, size=0.3)
    return comfy.sd.load_lora_for_models(patcher, None, weights, 1.0, 0)[0]


def in_fp32(patcher):
    """The same stored weights, with the LoRA added and all arithmetic done in fp32."""
    wide = model(3, dtype=torch.float32)
    for key, parameter in wide.model.diffusion_model.named_parameters():
        name, _, part = key.rpartition(".")
        parameter.copy_(patched_weight(patcher, name, patcher.model.diffusion_model.get_submodule(name), part))
    return wide


@every_file
@with_and_without_lora
def test_exact_follows_stock_from_the_first_run(file, lora):
    """Stock's own first run differs from its second when a LoRA meets 8-bit weights, so both are compared."""
    stock, ours = load(lora, **FILES[file]), moded(load(lora, **FILES[file]), "exact")
    for _ in range(2):
        assert torch.equal(sample(ours), sample(stock))
        assert_fast_path(ours, graphs=file in ("bf16", "fp8", "as fp8_e4m3fn", "as fp8_e5m2"))


@every_file
@with_and_without_lora
def test_fast_is_as_precise_as_stock(file, lora):
    truth, stock = sample(in_fp32(load(lora, **FILES[file]))), load(lora, **FILES[file])
    ours = moded(stock)
    first = sample(ours)
    assert_fast_path(ours)
    if NATIVE:
        assert torch.equal(sample(ours), first)
    assert error(first, truth) <= 1.1 * error(sample(stock), truth)


@pytest.mark.skipif(not NATIVE, reason="8-bit kernels need a GPU")
@every_file
@with_and_without_lora
def test_8bit_runs_in_8_bits_and_leaves_stock_alone(file, lora):
    truth, stock = sample(load(lora)), load(lora, **FILES[file])
    sample(stock)
    before, ours = sample(stock), moded(stock, "8bit")
    first = sample(ours)
    assert_fast_path(ours)
    assert states(ours)["gemm_8bit"] == "active", last_status(ours)
    assert torch.equal(sample(moded(stock, "8bit", cuda_graphs=False)), first)
    yardstick = max(error(sample(load(lora, format="fp8_scaled")), truth), error(before, truth))
    assert error(first, truth) <= 1.25 * yardstick
    sample(stock)
    assert torch.equal(sample(stock), before)
