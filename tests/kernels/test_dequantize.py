"""comfy-kitchen's layouts, against its own dequantisation."""

from dataclasses import replace

import comfy_kitchen
import pytest
import torch
from comfy_kitchen import tensor as kitchen_tensors
from kernel_cases import DEVICE, HALVES, ON_GPU, empty_quantized, error, noise, poisoned, run_native

from qwen_fast.kernels import dequantize as module
from qwen_fast.kernels.dequantize import dequantize
from qwen_fast.kernels.formats import Format, LowRank
from qwen_fast.kernels.kitchen_layouts import fits
from qwen_fast.kernels.requantize import requantize
from qwen_fast.model_patch.host import kitchen

CASES = {
    "nvfp4": ("TensorCoreNVFP4Layout", {}),
    "mxfp8": ("TensorCoreMXFP8Layout", {}),
    "w4a4": ("TensorCoreConvRotW4A4Layout", {}),
    "w4a8": ("AsymW4A8Int8Layout", {}),
    "w4a8, even levels": ("AsymW4A8Int8Layout", {"codebook": False, "group_size": 32, "scale_dtype": torch.float32}),
}
WIDTH = 3072 if ON_GPU else 512


def quantised(name, rows=256, width=WIDTH, **options):
    """Blocks differ widely in size, so one that took another's scale would show."""
    if not hasattr(kitchen_tensors, name):
        pytest.skip(f"this comfy-kitchen has no {name}")
    sizes = noise(rows, width // 16, dtype=torch.float32).exp().repeat_interleave(16, 1)
    with comfy_kitchen.use_backend("eager"):
        return kitchen_tensors.QuantizedTensor.from_float(noise(rows, width) * sizes / 50, name, **options)


def packed(case, rows=256):
    """Random codes reach every level, which no quantiser does. Returns them, and comfy-kitchen's values."""
    name, options = CASES[case]
    weight = quantised(name, rows, **options)
    codes = torch.randint(256, weight._qdata.shape, dtype=torch.uint8, device=DEVICE)
    if case == "mxfp8":
        codes[codes & 127 == 127] = 0  # NaN
    weight._qdata.view(torch.uint8).copy_(codes)
    with comfy_kitchen.use_backend("eager"):
        return kitchen.parts(weight, None), kitchen.layout_of(weight), weight.dequantize()


@pytest.mark.parametrize("case", CASES)
def test_the_reference_gives_kitchens_values(case):
    weight, layout, values = packed(case)
    out = poisoned(*values.shape, dtype=torch.float32)
    dequantize.reference(weight, layout, out)
    assert fits(weight, layout, *values.shape)
    assert error(out, values) < 1e-6


@pytest.mark.kernels
@pytest.mark.parametrize("case", CASES)
def test_the_kernel_gives_the_references_bits(monkeypatch, case):
    if not ON_GPU:
        monkeypatch.setattr(module, "PLAIN_TILE", (128, 256))
    weight, layout, values = packed(case)
    out, expected = (torch.full_like(values, -128, dtype=torch.int8 if layout.rotated else HALVES[-1]) for _ in "ab")
    run_native(dequantize, weight, layout, out)
    dequantize.reference(weight, layout, expected)
    assert torch.equal(out, expected)


@pytest.mark.kernels
@pytest.mark.parametrize("case", ["nvfp4", "mxfp8"])
def test_a_lora_is_added_before_the_rounding(case):
    (weight, layout, values), dtype = packed(case, 128), HALVES[-1]
    factors = noise(32, WIDTH, dtype=dtype, scale=0.1), noise(128, 32, dtype=dtype, scale=0.1)
    lora, out = LowRank(*factors, torch.full((32,), 0.5, device=DEVICE)), poisoned(*values.shape, dtype=dtype)
    run_native(dequantize, weight._replace(lora=lora), layout, out)
    expected = values + lora.product()
    assert error(out, expected) < 1.05 * error(expected.to(dtype), expected) < error(values, expected) / 10


@pytest.mark.kernels
@pytest.mark.parametrize("case", ["nvfp4", pytest.param("mxfp8", marks=pytest.mark.gpu)])
def test_rotated_int8_is_within_a_step_of_the_reference(case):
    weight, layout, values = packed(case, 128)
    rows = 128 if ON_GPU else 40  # each is a program
    out, expected = (empty_quantized((1, count, WIDTH), Format.ROTATED_INT8) for count in (rows, len(values)))
    run_native(requantize, weight, layout, out)
    requantize.reference(weight, layout, expected)
    assert error(out.scale, expected.scale[:, :rows]) < 1e-5
    assert (out.data.int() - expected.data[:, :rows]).abs().max() <= 1
    assert error(out.data, expected.data[:, :rows]) < 1e-3


def test_what_the_kernels_cannot_read_is_not_taken():
    padded = quantised("TensorCoreNVFP4Layout", rows=120)
    assert not fits(kitchen.parts(padded, None), kitchen.layout_of(padded), 120, WIDTH)
    assert kitchen.layout_of(quantised("TensorCoreConvRotW4A4Layout", convrot_groupsize=64)) is None


def test_nor_are_six_bits_or_corrections():
    weight = quantised("AsymW4A8Int8Layout")
    parts, layout = kitchen.parts(weight, None), kitchen.layout_of(weight)
    assert not fits(parts._replace(data=parts.data.new_empty(256, WIDTH * 6 // 8)), layout, 256, WIDTH)
    weight._params = replace(weight._params, correction=noise(WIDTH // 16, 256))
    assert kitchen.layout_of(weight) is None
