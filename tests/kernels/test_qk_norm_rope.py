import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import HALVES, error, noise, poisoned, rope_table, run_native

from qwen_fast.kernels.qk_norm_rope import HeadNorms, Prefix, Rope, qk_norm_rope

pytestmark = pytest.mark.kernels


def both(joint, span, rope):
    """A whole joint Q/K buffer after the kernel, and after the reference, has run on some of its rows."""
    norms = HeadNorms(noise(128, dtype=joint.dtype), noise(128, dtype=joint.dtype), 1e-6)
    expected = joint.clone()
    qk_norm_rope.reference(*expected[:, :, span], norms, rope)
    run_native(qk_norm_rope, *joint[:, :, span], norms, rope)
    return joint, expected


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALVES)
def test_is_bit_equal_to_eager_on_the_card(dtype):
    rope = Rope(rope_table(2, 2051, dtype))
    assert torch.equal(*both(noise(2, 2, 2057, 3072, dtype=dtype, scale=3), slice(6, None), rope))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALVES)
def test_is_bit_equal_to_comfy_kitchen_on_the_card(dtype):
    from comfy.ldm.flux.math import apply_rope1

    rope = Rope(rope_table(1, 4099, dtype), apply_rope1, half_fma=int(torch.version.cuda.split(".")[0]) >= 13)
    assert torch.equal(*both(noise(2, 1, 4099, 3072, dtype=dtype, scale=3), slice(None), rope))


@settings(max_examples=10, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 2), st.integers(1, 4), st.sampled_from([1, 4, 6, 24]), st.booleans())
def test_matches_eager_on_slices(batch, rows, heads, wide_table):
    table = rope_table(1, rows, torch.float32 if wide_table else torch.float16)
    assert error(*both(noise(2, batch, rows + 3, heads * 128), slice(2, -1), Rope(table))) < 1e-4


@pytest.mark.parametrize("dtype", HALVES)
def test_packs_a_qwen_image21_prefix_in_front(dtype):
    cached_k, cached_v = noise(2, 2, 5, 1024, dtype=dtype)
    q, (k, v) = noise(2, 3, 1024, dtype=dtype), poisoned(2, 2, 8, 1024, dtype=dtype)
    k[:, 5:], v[:, 5:] = noise(2, 2, 3, 1024, dtype=dtype)
    norms, rope = HeadNorms(*noise(2, 128, dtype=dtype), 1e-6), Rope(rope_table(1, 3, torch.float32))
    expected_q, expected_k, target_v = q.clone(), k[:, 5:].clone(), v[:, 5:].clone()
    qk_norm_rope.reference(expected_q, expected_k, norms, rope)
    run_native(qk_norm_rope, q, k[:, 5:], norms, rope, Prefix(cached_k, cached_v, k[:, :5], v[:, :5]))
    assert torch.equal(v, torch.cat([cached_v, target_v], 1))
    assert torch.equal(k[:, :5], cached_k)
    assert max(error(q, expected_q), error(k[:, 5:], expected_k)) < 1e-4
