import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import (
    HALVES,
    ON_GPU,
    QUANTISING_ERROR,
    empty_quantized,
    error,
    noise,
    poisoned,
    run_native,
)

from qwen_fast.kernels.formats import Format, rotate
from qwen_fast.kernels.norm_modulate import norm_modulate
from qwen_fast.kernels.residual_gate import Gated

pytestmark = pytest.mark.kernels


def both(x, gated, round_product=False, shifted=True):
    """The residual stream and the output, from the kernel and from the reference."""
    batch, _, width = x.shape
    shift, scale, gate = noise(batch, 1, 3 * width, dtype=x.dtype).chunk(3, -1)
    branch = Gated(torch.randn_like(x), gate, round_product) if gated else None
    expected_x, expected, out = x.clone(), poisoned(*x.shape, dtype=x.dtype), poisoned(*x.shape, dtype=x.dtype)
    norm_modulate.reference(expected_x, scale, shift if shifted else None, 1e-6, expected, branch)
    run_native(norm_modulate, x, scale, shift if shifted else None, 1e-6, out, branch)
    assert torch.equal(x, expected_x)
    return out, expected


@pytest.mark.gpu
@pytest.mark.parametrize(("gated", "round_product"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("width", [256, 512, 3072])
@pytest.mark.parametrize("dtype", HALVES)
def test_is_bit_equal_to_eager_on_the_card(dtype, width, gated, round_product):
    out, expected = both(noise(2, 4099, width, dtype=dtype, scale=5) + 1, gated, round_product)
    assert torch.equal(out, expected)


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 2), st.integers(1, 4), st.sampled_from([128, 768, 3072]), st.booleans(), st.booleans())
def test_matches_eager_on_slices(batch, rows, width, gated, round_product):
    assert error(*both(noise(batch, rows + 2, width)[:, 1:-1], gated, round_product)) < 1e-4


def test_without_a_shift_rounds_once():
    x, scale, out = noise(2, 5, 4096), noise(2, 1, 4096), poisoned(2, 5, 4096)
    run_native(norm_modulate, x, scale, None, 1e-6, out)
    expected = torch.nn.functional.layer_norm(x.float(), (4096,), eps=1e-6) * (1 + scale.float())
    assert error(out, expected.half()) < 5e-5


@pytest.mark.parametrize("format", Format)
def test_quantises_each_token(format):
    x, scale, shift = noise(2, 300 if ON_GPU else 3, 3072), noise(2, 1, 3072), noise(2, 1, 3072)
    out, expected = empty_quantized(x.shape, format), poisoned(*x.shape)
    norm_modulate.reference(x, scale, shift, 1e-6, expected)
    run_native(norm_modulate, x, scale, shift, 1e-6, out)
    values = rotate(out.widened()) if format is Format.ROTATED_INT8 else out.widened()
    assert error(values, expected) < 1.6 * QUANTISING_ERROR[format]  # modulated rows have heavier tails


def test_odd_widths_are_refused():
    x = noise(1, 2, 100)
    assert "100" in norm_modulate.refusal(x, x[:, :1], None, 1e-6, x).reason
