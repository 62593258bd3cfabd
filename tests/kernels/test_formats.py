"""Every fp8 code, through both ways of decoding it. On a card, e4m3 to bf16 takes the inline assembly."""

import pytest
import torch
from kernel_cases import DEVICE, HALVES

from qwen_fast.kernels.backend import jit, launch, tl
from qwen_fast.kernels.formats import FP8_TYPES, as_bits, decode, decode_as

pytestmark = pytest.mark.kernels


@jit()
def decode_both_ways(stored, plain, cast):
    index = tl.arange(0, 1024)
    codes = tl.load(stored + index)
    tl.store(plain + index, decode(codes).to(plain.dtype.element_ty))
    tl.store(cast + index, decode_as(codes, cast.dtype.element_ty))


@pytest.mark.parametrize("stored", FP8_TYPES)
@pytest.mark.parametrize("dtype", HALVES)
def test_finite_codes_keep_their_bits_and_nan_codes_give_nan(dtype, stored):
    """The assembly takes four codes at once, so each code comes in each of the four places."""
    codes = torch.cat([torch.arange(256, dtype=torch.uint8).roll(place) for place in range(4)]).view(stored)
    expected = codes.to(dtype)
    numbers = ~expected.isnan()
    outs = [torch.ones(1024, dtype=dtype, device=DEVICE) for _ in range(2)]
    launch(decode_both_ways, (1,), as_bits(codes.to(DEVICE)), *outs)
    for out in (out.cpu() for out in outs):
        assert torch.equal(out.isnan(), ~numbers)
        assert torch.equal(out[numbers].view(torch.int16), expected[numbers].view(torch.int16))
