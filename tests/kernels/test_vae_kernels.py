"""The VAE's kernels, against their references in fp32."""

import pytest
import torch
from kernel_cases import HALVES, error, noise, poisoned, run_native

from qwen_fast.kernels import wide_attention as attention_module
from qwen_fast.kernels.channel_norm import ChannelNorm, channel_norm
from qwen_fast.kernels.wide_attention import wide_attention

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("width", [24, 96, 288, 1152])
@pytest.mark.parametrize("case", ["sum and norm", "sum", "norm in place", "no SiLU"])
def test_channel_norm(case, width, dtype):
    x = noise(3, 7, width, dtype=dtype, scale=300.0)  # whose squares overflow fp16
    x[0, 0] = 0
    bias = None if case == "no SiLU" else noise(width, dtype=dtype, scale=100.0)
    residual = noise(*x.shape, dtype=dtype, scale=100.0) if "sum" in case else None
    norm = None if case == "sum" else ChannelNorm(noise(width, dtype=dtype), width**0.5, case != "no SiLU")
    in_place, wide = case in ("sum", "norm in place"), x.float()
    out, expected = (x, wide) if in_place else (poisoned(*x.shape, dtype=dtype), torch.empty_like(wide))
    channel_norm.reference(wide, bias, residual, norm, expected)
    run_native(channel_norm, x, bias, residual, norm, out)
    assert max(error(x, wide), error(out, expected)) < torch.finfo(dtype).eps / 2


def test_channel_norm_refuses_gaps():
    x = noise(4, 64)[:, :32]
    assert "contiguous" in channel_norm.refusal(x, None, None, None, x).reason


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("tokens", "sharpness"), [(1, 1.0), (35, 1.0), (150, 30.0)])
def test_wide_attention(tokens, sharpness, dtype, monkeypatch):
    monkeypatch.setattr(attention_module, "QUERIES", 64)
    monkeypatch.setattr(attention_module, "CHUNK", 128)
    q, k, v = noise(tokens, 3 * 384, dtype=dtype).chunk(3, dim=1)
    q, out, expected = q * sharpness, poisoned(tokens, 384, dtype=dtype), poisoned(tokens, 384, dtype=torch.float32)
    wide_attention.reference(q.float(), k.float(), v.float(), expected)
    run_native(wide_attention, q, k, v, out)
    assert error(out, expected) < torch.finfo(dtype).eps / 2
