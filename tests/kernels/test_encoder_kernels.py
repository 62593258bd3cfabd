"""The text encoder's kernels against their references, at both towers' widths."""

import pytest
import torch
from kernel_cases import HALVES, error, noise, poisoned, quantized_weight, run_native

from qwen_fast.kernels.bias_rope import bias_rope
from qwen_fast.kernels.flat_swiglu import flat_swiglu
from qwen_fast.kernels.formats import Format
from qwen_fast.kernels.residual_norm import Norm, residual_norm
from qwen_fast.kernels.text_linear import text_linear
from qwen_fast.kernels.upcast import upcast

pytestmark = [pytest.mark.kernels, pytest.mark.parametrize("dtype", HALVES)]


@pytest.mark.parametrize(("adds", "centres"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("width", [4096, 1152, 100])
def test_residual_norm(dtype, width, adds, centres):
    stream, (weight, bias) = noise(1, 3, width, dtype=torch.float32) + 0.5, noise(2, width, dtype=torch.float32)
    stream[0, 0, 7], stream[0, 1] = 1e4, stream[0, 1] * 1e-3  # an outlier, and a row in which epsilon counts
    out, norm = noise(1, 3, width, dtype=dtype, scale=1e-3), Norm(weight, bias if centres else None, 1e-6)
    expected_stream, expected = stream.clone(), torch.empty_like(stream)
    residual_norm.reference(expected_stream, out if adds else None, norm, expected)
    run_native(residual_norm, stream, out if adds else None, norm, out)
    assert torch.equal(stream, expected_stream)
    assert max(map(error, out[0], expected[0])) < torch.finfo(dtype).eps / 2


@pytest.mark.parametrize("norms", [False, True])
@pytest.mark.parametrize(("heads", "rotated", "width"), [(36, 32, 128), (48, 32, 72), (3, 2, 64)])
def test_bias_rope(dtype, heads, rotated, width, norms):
    qkv, bias = noise(3, heads, width, dtype=dtype), noise(heads, width, dtype=torch.float32, scale=50)
    table = noise(3, width, dtype=torch.float32)
    norm = Norm(noise(rotated, width, dtype=torch.float32), None, 100.0) if norms else None
    (out, expected), half = poisoned(2, *qkv.shape, dtype=torch.float32), poisoned(*qkv.shape, dtype=dtype)
    bias_rope.reference(qkv, bias, norm, table, rotated, expected)
    run_native(bias_rope, qkv, bias, norm, table, rotated, out)
    run_native(bias_rope, qkv, bias, norm, table, rotated, half)
    for part in (slice(rotated), slice(rotated, None)):
        assert error(out[:, part], expected[:, part]) < 1e-6
        assert error(half[:, part], expected[:, part]) < torch.finfo(dtype).eps / 2


def test_int8_weights_with_16_bit_inputs(dtype):
    x, weight = noise(1, 70, 256, dtype=dtype), quantized_weight(noise(128, 256), None, Format.INT8)
    wide, out = poisoned(128, 256, dtype=dtype), poisoned(1, 70, 128, dtype=dtype)
    run_native(upcast, weight, wide)
    run_native(text_linear, x, [weight], [out])
    assert torch.equal(wide, weight.widened().to(dtype))
    assert error(out, x.float() @ weight.widened().T) < torch.finfo(dtype).eps / 2


@pytest.mark.parametrize("width", [18944, 3420])
def test_flat_swiglu(dtype, width):
    gate, up = noise(2, 3, width, dtype=dtype, scale=4)
    expected, untouched = torch.empty_like(gate, dtype=torch.float32), up.clone()
    flat_swiglu.reference(gate, up, expected)
    run_native(flat_swiglu, gate, up, gate)
    assert error(gate, expected) < torch.finfo(dtype).eps / 2
    assert torch.equal(up, untouched)


def test_refusals(dtype):
    x, wide = noise(4, 2, 256, dtype=dtype), noise(1, 8192, dtype=dtype)
    assert "wider" in residual_norm.refusal(wide.float(), None, Norm(wide[0].float(), None, 1e-6), wide).reason
    assert "wider" in bias_rope.refusal(x, x[0].float(), None, x[:, 0].float(), 1, x.float()).reason
    assert "contiguous" in flat_swiglu.refusal(x[:, 0], x[:, 1], x[:, 0]).reason
