import pytest
import torch
from kernel_cases import DEVICE, HALVES, ON_GPU, error, noise, poisoned, quantized, quantized_weight, run_native

from qwen_fast.kernels import gemm_8bit as gemm_module
from qwen_fast.kernels.backend import card
from qwen_fast.kernels.cards import HOPPER, SMALL
from qwen_fast.kernels.formats import FP8_TYPES, Format, LowRank, Quantized, Weight
from qwen_fast.kernels.gemm_8bit import gemm_8bit, multiply
from qwen_fast.kernels.low_rank import project_down
from qwen_fast.kernels.text_linear import text_linear, text_qkv
from qwen_fast.kernels.upcast import upcast

pytestmark = pytest.mark.kernels
WIDTH = 3072 if ON_GPU else 256


def exact(x, weight, gelu=False):
    rows = x.widened() if isinstance(x, Quantized) else x
    product = rows.double() @ weight.widened().double().T + (0 if weight.bias is None else weight.bias.double())
    return torch.nn.functional.gelu(product, approximate="tanh") if gelu else product


def rounding(dtype):
    return torch.finfo(dtype).eps / 2


def dense(dtype):
    return Weight(noise(WIDTH, WIDTH, dtype=dtype, scale=WIDTH**-0.5), noise(WIDTH, dtype=dtype))


@pytest.mark.parametrize(("batch", "rows"), [(1, 1), (1, 6), (2, 65)])
@pytest.mark.parametrize("dtype", HALVES)
def test_text_qkv_lands_in_the_joint_buffers_in_order(dtype, batch, rows):
    x, weights = noise(batch, rows, WIDTH, dtype=dtype), [dense(dtype) for _ in "qkv"]
    joint = poisoned(3, batch, rows + 3, WIDTH, dtype=dtype)
    run_native(text_qkv, x, weights, list(joint[:, :, :rows]))
    assert joint[:, :, rows:].isnan().all()
    for weight, out in zip(weights, joint[:, :, :rows], strict=True):
        assert error(out, exact(x, weight)) < rounding(dtype)
        alone = poisoned(batch, rows, WIDTH, dtype=dtype)
        run_native(text_linear, x, [weight], [alone])
        assert torch.equal(alone, out)


@pytest.mark.parametrize(("stored", "scaled"), [(FP8_TYPES[0], False), (FP8_TYPES[0], True), (FP8_TYPES[1], False)])
def test_text_linear_reads_fp8_weights_as_stored(stored, scaled):
    dtype = HALVES[-1]
    x, out = noise(1, 7, WIDTH, dtype=dtype), poisoned(1, 7, WIDTH, dtype=dtype)
    weight = Weight(*(part.to(stored) for part in dense(dtype)[:2]), noise(1, dtype=torch.float32) if scaled else None)
    run_native(text_linear, x, [weight], [out], True)
    assert error(out, exact(x, weight, gelu=True)) < rounding(dtype)


def test_text_qkv_multiplies_int8():
    x = quantized(noise(2, 7, WIDTH), Format.ROTATED_INT8)
    weights = [quantized_weight(*dense(torch.float16)[:2], Format.ROTATED_INT8) for _ in "qkv"]
    outs = list(poisoned(3, 2, 7, WIDTH))
    run_native(text_qkv, x, weights, outs)
    assert max(error(out, exact(x, weight)) for weight, out in zip(weights, outs, strict=True)) < rounding(torch.half)


def test_text_qkv_refuses_layers_of_different_formats():
    x, weight = noise(1, 2, WIDTH), dense(torch.float16)
    other = weight._replace(data=weight.data.to(FP8_TYPES[0]))
    assert "differ" in text_qkv.refusal(x, [weight, other, weight], [x, x, x]).reason


@pytest.mark.parametrize("gelu", [False, True])
@pytest.mark.parametrize("format", [Format.FP8, Format.ROTATED_INT8])
def test_gemm_8bit_matches_the_exact_product(format, gelu):
    dtype, rows = HALVES[-1], 1157 if ON_GPU else 131
    x = quantized(noise(2, rows, WIDTH), format)
    weight, joint = quantized_weight(*dense(dtype)[:2], format), poisoned(2, rows + 7, WIDTH, dtype=dtype)
    run_native(gemm_8bit, x, weight, joint[:, 6:-1], gelu)
    assert error(joint[:, 6:-1], exact(x, weight, gelu)) < max(rounding(dtype), 2e-3)  # Hopper sums fp8 in 14 bits
    assert joint[:, :6].isnan().all()
    assert joint[:, -1].isnan().all()


@pytest.mark.skipif(not card(DEVICE).fp8, reason="needs sm_89 or newer")
def test_gemm_8bit_takes_a_plain_fp8_layer_and_gives_zero_rows_the_bias():
    dtype = HALVES[-1]
    x, out = noise(1, 5, WIDTH), poisoned(1, 5, WIDTH, dtype=dtype)
    x[:, 2] = 0
    x, weight = quantized(x, Format.FP8), Weight(*(part.to(FP8_TYPES[0]) for part in dense(dtype)[:2]))
    run_native(gemm_8bit, x, weight, out)
    assert error(out, exact(x, weight)) < max(rounding(dtype), 2e-3)
    assert torch.equal(out[0, 2], weight.bias.to(dtype))


def lora_of(rank, dtype):
    return LowRank(
        noise(rank, WIDTH, dtype=dtype, scale=WIDTH**-0.5),
        noise(WIDTH, rank, dtype=dtype, scale=rank**-0.5),
        noise(rank, dtype=torch.float32),
    )


def projected(x, weight, lora, parts):
    """The weight with its LoRA, as a product takes it, and the weight that this stands for."""
    rows = (x.data if isinstance(x, Quantized) else x).shape[:2]
    out = poisoned(*rows, parts * lora.rank, dtype=lora.up.dtype)
    run_native(project_down, x, lora, out)
    expected = torch.empty_like(out)
    project_down.reference(x, lora, expected)
    assert error(out, expected) < rounding(out.dtype)
    return weight._replace(lora=lora._replace(projected=out)), Weight(weight.widened() + lora.product(), weight.bias)


@pytest.mark.parametrize("rank", [16, 64, 80])
@pytest.mark.parametrize("format", [Format.FP8, Format.ROTATED_INT8])
def test_gemm_8bit_adds_a_lora_before_gelu(format, rank):
    dtype, rows = HALVES[-1], 1157 if ON_GPU else 131
    x, out = quantized(noise(2, rows, WIDTH), format), poisoned(2, rows, WIDTH, dtype=dtype)
    weight, merged = projected(x, quantized_weight(*dense(dtype)[:2], format), lora_of(rank, dtype), 1)
    run_native(gemm_8bit, x, weight, out, True)
    assert error(out, exact(x, merged, True)) < max(rounding(dtype), 2e-3)


@pytest.mark.parametrize(("rank", "gelu"), [(0, False), (0, True), (80, False), (80, True)])
@pytest.mark.parametrize("tiles", [card(DEVICE).kind.tiles] if ON_GPU else [SMALL, HOPPER])
def test_every_int8_tile_gives_the_same_bytes(tiles, rank, gelu):
    """Tuning may choose any of them."""
    dtype, rows = HALVES[-1], 1157 if ON_GPU else 261
    x = quantized(noise(1, rows, WIDTH), Format.ROTATED_INT8)
    weight = merged = quantized_weight(*dense(dtype)[:2], x.format)
    if rank:
        weight, merged = projected(x, weight, lora_of(rank, dtype), 1)
    outs = poisoned(len(tiles), 1, rows + 1, WIDTH, dtype=dtype)
    for tile, out in zip(tiles, outs, strict=True):
        multiply(tile, x, weight, out[:, :rows], gelu)
        assert torch.equal(out[:, :rows], outs[0, :, :rows]), tile
    assert error(outs[0, :, :rows], exact(x, merged, gelu)) < max(rounding(dtype), 2e-3)
    assert outs[:, :, rows].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("format", [Format.FP8])
def test_the_rtx_50_s_scaled_product_has_unit_scales(monkeypatch, format):
    """Other cards run it too, in 16 bits."""
    monkeypatch.setattr(gemm_module, "fp8_dot", lambda gpu: "scaled")
    x, out = quantized(noise(1, 131, WIDTH), format), poisoned(1, 131, WIDTH, dtype=torch.bfloat16)
    weight = quantized_weight(*dense(out.dtype)[:2], format)
    multiply(SMALL[0], x, weight, out)
    assert error(out, exact(x, weight)) < rounding(out.dtype)


def test_text_qkv_adds_each_layer_s_own_lora_and_changes_no_bit_by_joining_them():
    dtype = HALVES[-1]
    x, plain = noise(2, 65, WIDTH, dtype=dtype), dense(dtype)
    pairs = [projected(x, dense(dtype), lora_of(rank, dtype), 2) for rank in (16, 80)]
    weights, merged = zip(pairs[0], (plain, plain), pairs[1], strict=True)
    outs = list(poisoned(3, 2, 65, WIDTH, dtype=dtype))
    run_native(text_qkv, x, weights, outs)
    for weight, whole, out in zip(weights, merged, outs, strict=True):
        assert error(out, exact(x, whole)) < rounding(dtype)
        alone = poisoned(2, 65, WIDTH, dtype=dtype)
        run_native(text_linear, x, [weight], [alone])
        assert torch.equal(alone, out)


@pytest.mark.parametrize("stored", [FP8_TYPES[0], HALVES[-1]])
def test_upcast_adds_a_lora(stored):
    dtype = HALVES[-1]
    weight = Weight(dense(dtype).data.to(stored), None, noise(1, dtype=torch.float32), lora_of(48, dtype))
    out = poisoned(WIDTH, WIDTH, dtype=dtype)
    run_native(upcast, weight, out)
    assert error(out, weight.widened() + weight.lora.product()) < rounding(dtype)
