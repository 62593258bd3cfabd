import pytest
import torch
from kernel_cases import DEVICE, HALVES, ON_GPU, error, noise, poisoned, run_native

from qwen_fast.kernels.attention import attention
from qwen_fast.kernels.backend import card

pytestmark = [pytest.mark.kernels, pytest.mark.skipif(ON_GPU and not card(DEVICE).hopper, reason="needs a Hopper card")]


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (128, 128), (130, 261)])
@pytest.mark.parametrize("dtype", HALVES)
def test_attends_within_its_rows_only(dtype, queries, keys):
    q, k, v, out = poisoned(4, 2, keys + 9, 256, dtype=dtype)
    operands = [q[:, 3 : 3 + queries], k[:, 3 : 3 + keys], v[:, 3 : 3 + keys]]
    for operand in operands:
        operand.copy_(noise(*operand.shape))
    expected = poisoned(2, queries, 256, dtype=torch.float32)
    attention.reference(*(x.float() for x in operands), 2, expected)
    run_native(attention, *operands, 2, out[:, 3 : 3 + queries])
    assert error(out[:, 3 : 3 + queries], expected) < torch.finfo(dtype).eps / 2
    assert out.isnan().sum() == out.numel() - expected.numel()
