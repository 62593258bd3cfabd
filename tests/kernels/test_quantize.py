import pytest
import torch
from kernel_cases import HALVES, QUANTISING_ERROR, empty_quantized, error, noise, poisoned, run_native

from qwen_fast.kernels.formats import FP8_TYPES, Format, Weight, rotate
from qwen_fast.kernels.quantize import quantize
from qwen_fast.kernels.swiglu import swiglu
from qwen_fast.kernels.upcast import upcast

pytestmark = pytest.mark.kernels


def restored(out):
    return rotate(out.widened()) if out.format is Format.ROTATED_INT8 else out.widened()


@pytest.mark.parametrize("width", [512, 12288])
@pytest.mark.parametrize("format", Format)
def test_keeps_huge_tiny_and_zero_rows(format, width):
    x = noise(2, 5, width, dtype=HALVES[-1])[:, 1:]
    x[:, 0] *= 1e4 if x.dtype == torch.float16 else 1e7
    x[:, 1] *= 1e-3
    x[:, 3] = 0
    out = empty_quantized(x.shape, format)
    run_native(quantize, x, out)
    assert all(error(restored(out)[:, row], x[:, row]) < QUANTISING_ERROR[format] for row in range(3))
    assert not restored(out)[:, 3].any()


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
@pytest.mark.parametrize("format", Format)
def test_a_value_that_is_not_finite_stays_visible(format, bad):
    x = noise(1, 2, 3072)
    x[0, 0, 1500] = bad
    out = empty_quantized(x.shape, format)
    run_native(quantize, x, out)
    assert out.scale.isfinite().tolist() == [[False, True]]


@pytest.mark.parametrize("stored", FP8_TYPES)
@pytest.mark.parametrize("dtype", HALVES)
def test_upcast_is_exact_for_every_finite_code(dtype, stored):
    codes = torch.arange(256, dtype=torch.uint8).view(stored).float().nan_to_num(0, 0, 0)
    out = poisoned(2, 128, dtype=dtype)
    weight = Weight(codes.reshape(2, 128).to(out.device, stored))
    run_native(upcast, weight, out)
    assert torch.equal(out, weight.data.to(dtype))


@pytest.mark.parametrize("scales", [1, 3])
def test_upcast_applies_scales(scales):
    weight = Weight(noise(3, 5000, dtype=FP8_TYPES[0]), None, noise(scales, dtype=torch.float32))
    out = poisoned(3, 5000)
    run_native(upcast, weight, out)
    assert torch.equal(out, weight.widened().half())


@pytest.mark.parametrize("dtype", HALVES)
def test_qwen_image21_swiglu_matches_eager(dtype):
    gate, up = noise(2, 3, 2 * 12288, dtype=dtype, scale=3).chunk(2, -1)
    out = poisoned(2, 3, 12288, dtype=dtype)
    run_native(swiglu, gate, up, out)
    assert error(out, torch.nn.functional.silu(gate) * up) < 2e-4


@pytest.mark.parametrize("format", [Format.FP8, Format.ROTATED_INT8])
def test_qwen_image21_swiglu_quantises(format):
    gate, up = noise(2, 2, 3, 1536)
    out = empty_quantized(gate.shape, format)
    run_native(swiglu, gate, up, out)
    assert error(restored(out), torch.nn.functional.silu(gate) * up) < QUANTISING_ERROR[format]
