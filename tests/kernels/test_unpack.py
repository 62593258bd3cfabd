"""GGUF's types, against the `gguf` package, and fp8 weights."""

import pytest
import torch
from kernel_cases import (
    DEVICE,
    HALVES,
    ON_GPU,
    QUANTISING_ERROR,
    empty_quantized,
    error,
    noise,
    poisoned,
    quantized,
    run_native,
)

from qwen_fast.kernels.formats import FP8_TYPES, Format, LowRank, Weight, rotate
from qwen_fast.kernels.gguf_types import PACKINGS, plain_packing, unpacked
from qwen_fast.kernels.unpack import unpack
from qwen_fast.kernels.unpack_rotated import unpack_fp8, unpack_rotated

gguf = pytest.importorskip("gguf")
every_type = pytest.mark.parametrize("packing", PACKINGS.values(), ids=PACKINGS)


def any_bits(packing, rows, width):
    """Random bytes reach every level and scale, which no encoder does. Returns them, and the package's values."""
    if packing.planes:
        blocks = torch.randint(256, (rows * width // packing.values, packing.size), dtype=torch.uint8)
        for at in {packing.step_at, packing.floor_at} - {None}:
            blocks[:, at : at + 2] = noise(len(blocks), 1, scale=1e-3, device="cpu").view(torch.uint8)
    else:
        blocks = noise(rows, width, dtype=packing.dtype, device="cpu").view(torch.uint8)
    stored = blocks.view(rows, -1)
    values = gguf.dequantize(stored.numpy(), gguf.GGMLQuantizationType[packing.name])
    return stored.to(DEVICE), torch.tensor(values, device=DEVICE)


@every_type
def test_the_reference_gives_the_packages_bits(packing):
    stored, values = any_bits(packing, 8, 768)
    assert gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[packing.name]] == (packing.values, packing.size)
    assert torch.equal(unpacked(stored, packing), values)


@pytest.mark.kernels
@every_type
@pytest.mark.parametrize("width", [768, 3072] if ON_GPU else [512])
def test_16_bits_are_the_packages_values_rounded_once(packing, width):
    stored, values = any_bits(packing, 128 if ON_GPU else 64, width)
    out = poisoned(*values.shape, dtype=HALVES[-1])
    run_native(unpack, Weight(stored), packing, out)
    assert torch.equal(out, values.to(out.dtype))


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["Q4_K", "Q8_0", "BF16"])
def test_a_lora_is_added_before_the_rounding(name):
    (stored, values), dtype = any_bits(PACKINGS[name], 128, 256), HALVES[-1]
    down, up = noise(32, 256, dtype=dtype, scale=values.std().item()), noise(128, 32, dtype=dtype)
    lora = LowRank(down, up, torch.tensor([0.25, -0.125] * 16, device=DEVICE))
    out, expected = poisoned(*values.shape, dtype=dtype), values + lora.product()
    run_native(unpack, Weight(stored, lora=lora), PACKINGS[name], out)
    assert error(out, expected) < 1.01 * error(expected.to(dtype), expected)


def assert_rotates(packing, rows, width):
    stored, values = any_bits(packing, rows, width)
    stored[1], values[1] = 0, 0
    out = empty_quantized((1, rows, width), Format.ROTATED_INT8)
    run_native(unpack_rotated, stored, packing, out)
    expected = quantized(values[None], Format.ROTATED_INT8)
    torch.testing.assert_close(out.scale, expected.scale, rtol=1e-5, atol=0)
    assert (out.data.int() - expected.data.int()).abs().max() <= 1
    assert error(rotate(out.widened())[0], values) < 1.01 * error(rotate(expected.widened())[0], values)


@pytest.mark.kernels
@every_type
def test_rotated_int8_is_what_quantising_the_values_gives(packing):
    assert_rotates(packing, 3, 768)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [3072, 12288])
@pytest.mark.parametrize("name", ["Q4_K", "Q8_0"])
def test_rotated_int8_at_full_width(name, width):
    assert_rotates(PACKINGS[name], 256, width)


@pytest.mark.kernels
def test_rows_that_are_no_whole_tiles_are_refused():
    packing = PACKINGS["Q8_0"]
    stored, values = any_bits(packing, 64, 96)
    out = poisoned(*values.shape)
    assert "multiple of 256" in unpack.refusal(Weight(stored), packing, out).reason
    assert unpack_rotated.refusal(stored, packing, empty_quantized((1, 64, 96), Format.ROTATED_INT8))
    unpack.reference(Weight(stored), packing, out)
    assert torch.equal(out, values.half())


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("dtype", "scales"), [(FP8_TYPES[0], 0), (FP8_TYPES[0], 1), (FP8_TYPES[1], 3), (torch.float16, 0)], ids=str
)
def test_an_fp8_weight_is_rotated_with_its_scale(dtype, scales):
    width = 12288 if ON_GPU and scales == 1 else 768
    weight = Weight(noise(3, width, dtype=dtype, scale=20), None, noise(scales).float() if scales else None)
    out = empty_quantized((1, 3, width), Format.ROTATED_INT8)
    run_native(unpack_fp8, weight.data.view(torch.uint8), plain_packing(dtype), out, weight.scale)
    assert error(rotate(out.widened())[0], weight.widened()) < QUANTISING_ERROR[out.format]
    expected = empty_quantized((1, 3, width), Format.ROTATED_INT8)
    unpack_fp8.reference(weight.data.view(torch.uint8), plain_packing(dtype), expected, weight.scale)
    torch.testing.assert_close(out.scale, expected.scale, rtol=1e-5, atol=0)
    assert (out.data.int() - expected.data.int()).abs().max() <= 1


@pytest.mark.kernels
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_nan_in_an_fp8_weight_is_not_lost_in_int8():
    stored, out = noise(2, 256, dtype=FP8_TYPES[0]).view(torch.uint8), empty_quantized((1, 2, 256), Format.ROTATED_INT8)
    stored[1, 7] = 0x7F
    run_native(unpack_fp8, stored, plain_packing(FP8_TYPES[0]), out)
    assert out.scale.isfinite().tolist() == [[True, False]]
