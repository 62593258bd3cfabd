"""Offsets past 2**31 elements. Each test compares the last rows, which a 32-bit offset would miss."""

import pytest
import torch
from kernel_cases import empty_quantized, error, noise, quantized_weight, rope_table, run_native

from qwen_fast.kernels.formats import Format
from qwen_fast.kernels.gemm_8bit import gemm_8bit
from qwen_fast.kernels.norm_modulate import norm_modulate
from qwen_fast.kernels.qk_norm_rope import HeadNorms, Rope, qk_norm_rope
from qwen_fast.kernels.quantize import quantize
from qwen_fast.kernels.residual_gate import Gated, residual_gate
from qwen_fast.kernels.swiglu import swiglu
from qwen_fast.kernels.text_linear import text_linear

pytestmark = pytest.mark.gpu
WIDTH = 3072
ROWS = 2**31 // WIDTH + 100
TAIL = slice(-50, None)


@pytest.fixture
def pair():
    if torch.cuda.mem_get_info()[0] < 14 * 2**30:
        pytest.skip("needs 14 GiB of free VRAM")
    yield [torch.randn(1, ROWS, WIDTH, dtype=torch.bfloat16, device="cuda") for _ in range(2)]
    torch.cuda.empty_cache()


def row():
    return noise(1, 1, WIDTH, dtype=torch.bfloat16)


def test_residual_gate(pair):
    (x, update), gate = pair, row()
    expected = torch.addcmul(x[:, TAIL], gate, update[:, TAIL])
    run_native(residual_gate, x, Gated(update, gate), x)
    assert torch.equal(x[:, TAIL], expected)


def test_norm_modulate(pair):
    (x, out), scale, shift = pair, row(), row()
    expected = torch.empty_like(x[:, TAIL])
    norm_modulate.reference(x[:, TAIL], scale, shift, 1e-6, expected)
    run_native(norm_modulate, x, scale, shift, 1e-6, out)
    assert torch.equal(out[:, TAIL], expected)


def test_qk_norm_rope(pair):
    norms, table = HeadNorms(*noise(2, 128, dtype=torch.bfloat16), 1e-6), rope_table(1, ROWS, torch.bfloat16)
    expected = [x[:, TAIL].clone() for x in pair]
    qk_norm_rope.reference(*expected, norms, Rope(table[:, TAIL]))
    run_native(qk_norm_rope, *pair, norms, Rope(table))
    assert all(torch.equal(x[:, TAIL], tail) for x, tail in zip(pair, expected, strict=True))


def test_qwen_image21_swiglu(pair):
    gate, up = pair
    expected = torch.nn.functional.silu(gate[:, TAIL]) * up[:, TAIL]
    run_native(swiglu, gate, up, up)
    assert error(up[:, TAIL], expected) < 2e-4


@pytest.mark.parametrize("product", ["image", "text"])
def test_quantize_and_multiply(pair, product):
    x, out = pair
    tokens = empty_quantized(x.shape, Format.ROTATED_INT8)
    matrix = noise(WIDTH, WIDTH, dtype=torch.bfloat16)
    weight = quantized_weight(matrix, None, Format.ROTATED_INT8)
    run_native(quantize, x, tokens)
    run_native(gemm_8bit, tokens, weight, out) if product == "image" else run_native(
        text_linear, tokens, [weight], [out]
    )
    assert error(out[:, TAIL], x[:, TAIL] @ matrix.T) < 0.02
