"""The text encoder's three kernels against their references, at both towers' widths."""

import pytest
import torch
from kernel_cases import HALVES, error, noise, poisoned, run_native

from qwen_fast.kernels.bias_rope import bias_rope
from qwen_fast.kernels.flat_swiglu import flat_swiglu
from qwen_fast.kernels.rms_norm import rms_norm

pytestmark = [pytest.mark.kernels, pytest.mark.parametrize("dtype", HALVES)]


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("width", [3584, 1280, 100])
def test_rms_norm(dtype, width, adds):
    stream, weight = noise(1, 3, width, dtype=torch.float32), noise(width, dtype=torch.float32)
    stream[0, 0, 7], stream[0, 1] = 1e4, stream[0, 1] * 1e-3  # an outlier, and a row in which epsilon counts
    out = noise(1, 3, width, dtype=dtype, scale=1e-3)
    expected_stream, expected = stream.clone(), torch.empty_like(stream)
    rms_norm.reference(expected_stream, out if adds else None, weight, 1e-6, expected)
    run_native(rms_norm, stream, out if adds else None, weight, 1e-6, out)
    assert torch.equal(stream, expected_stream)
    assert max(map(error, out[0], expected[0])) < torch.finfo(dtype).eps / 2


@pytest.mark.parametrize(("heads", "rotated", "width"), [(36, 32, 128), (48, 32, 80), (3, 2, 64)])
def test_bias_rope(dtype, heads, rotated, width):
    qkv, bias = noise(3, heads, width, dtype=dtype), noise(heads, width, dtype=torch.float32, scale=50)
    table = noise(3, width, dtype=torch.float32)
    out, expected = poisoned(2, *qkv.shape, dtype=torch.float32)
    bias_rope.reference(qkv, bias, table, rotated, expected)
    run_native(bias_rope, qkv, bias, table, rotated, out)
    assert error(out, expected) < 1e-6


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
    assert "wider" in rms_norm.refusal(wide.float(), None, wide[0].float(), 1e-6, wide).reason
    assert "wider" in bias_rope.refusal(x, x[0].float(), x[:, 0].float(), 1, x.float()).reason
    assert "contiguous" in flat_swiglu.refusal(x[:, 0], x[:, 1], x[:, 0]).reason
