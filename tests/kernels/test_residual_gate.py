import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import GATE_LAYOUTS, HALVES, gate_case, noise, run_native

from qwen_fast.kernels.residual_gate import Gated, residual_gate

pytestmark = pytest.mark.kernels


def eager(residual, update, gate, round_product):
    return residual + gate * update if round_product else torch.addcmul(residual, gate, update)


@pytest.mark.parametrize("round_product", [False, True])
@pytest.mark.parametrize("layout", GATE_LAYOUTS)
@pytest.mark.parametrize("dtype", HALVES)
def test_equals_eager(dtype, layout, round_product):
    residual, update, gate = gate_case(layout, dtype)
    out = torch.full_like(residual, torch.nan)
    run_native(residual_gate, residual, Gated(update, gate, round_product), out)
    torch.testing.assert_close(out, eager(residual, update, gate, round_product), atol=0, rtol=0)


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 3), st.integers(1, 9), st.sampled_from([1, 7, 128, 1040]), st.integers(0, 2), st.booleans())
def test_works_in_place_on_any_slice(batch, rows, width, skip, round_product):
    whole = noise(batch, rows + skip + 1, width)
    before = whole.clone()
    residual, update, gate = whole[:, skip:-1], noise(batch, rows, width), noise(batch, 1, 3 * width)[..., -width:]
    before[:, skip:-1] = eager(residual, update, gate, round_product)
    run_native(residual_gate, residual, Gated(update, gate, round_product), residual)
    assert torch.equal(whole, before)


def test_fp32_is_refused():
    residual, update, gate = gate_case("row", torch.float32)
    assert "float32" in residual_gate.refusal(residual, Gated(update, gate), residual).reason
