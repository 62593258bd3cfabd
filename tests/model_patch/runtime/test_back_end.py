"""Our choice of attention back end, which must leave the process's own choice alone."""

import pytest
import torch
from kernel_cases import DEVICE, error
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from qwen_fast.model_patch.runtime.attention import on_cudnn


def operands(dtype):
    """Views of joint buffers, with more keys than queries, as a block of 2.1 has them."""
    joint = torch.randn(3, 2, 300, 4, 128, generator=torch.Generator().manual_seed(0)).to(DEVICE, dtype)
    q, k, v = joint[:, :, 7:].transpose(2, 3)
    return q[:, :, 37:], k, v


def test_no_global_switch_is_set_and_what_cudnn_cannot_take_still_runs(monkeypatch):
    for switch in ("_set_sdp_priority_order", "_set_sdp_use_cudnn", "_set_sdp_use_flash"):
        monkeypatch.setattr(torch._C, switch, lambda *_: pytest.fail("a switch of the whole process was set"))
    q, k, v = operands(torch.float32)
    assert error(on_cudnn(q, k, v), (q @ k.mT / 128**0.5).softmax(-1) @ v) < 1e-3


@pytest.mark.gpu
def test_the_bits_are_cudnn_s():
    q, k, v = operands(torch.bfloat16)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        expected = scaled_dot_product_attention(q, k, v)
    with sdpa_kernel([SDPBackend.MATH, SDPBackend.CUDNN_ATTENTION], set_priority=True):
        assert torch.equal(on_cudnn(q, k, v), expected)
