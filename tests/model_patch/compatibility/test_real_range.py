"""Activations as large as the trained model's: finite wherever stock is, and never black without a word."""

import pytest
import torch
from comparing import MODES, narrow
from kernel_cases import INTERPRETED, ON_GPU
from sampling import assert_fast_path, moded, sample, text

from qwen_fast.model_patch.status import last_status
from qwen_fast.tools.seeded import FORMATS

pytestmark = pytest.mark.skipif(INTERPRETED, reason="the interpreter has no bf16, and these values exceed fp16")
EVERY_MODE = (*MODES, "8bit")


def extreme(**options):
    return narrow(4, profile="real_range", **options)


def run(patcher):
    return sample(patcher, text(20, zero_rows=5), text(6, seed=1, zero_rows=1), steps=3 if ON_GPU else 2)


@pytest.mark.parametrize("format", FORMATS)
def test_every_mode_is_finite_with_zero_rows_and_a_six_token_prompt(format):
    stock = extreme(format=format)
    expected = run(stock)
    assert expected.isfinite().all()
    for mode in EVERY_MODE:
        ours = moded(stock, mode)
        result = run(ours)
        assert result.isfinite().all(), mode
        assert mode != "exact" or torch.equal(result, expected)
        assert_fast_path(ours, graphs=mode != "exact" or format in ("bf16", "fp8"))


@pytest.mark.parametrize("mode", EVERY_MODE)
def test_an_fp16_model_stops_with_its_cause(mode):
    with pytest.raises(RuntimeError, match=r"black image.*fp16"):
        sample(moded(extreme(dtype=torch.float16), mode), size=(32, 32), steps=1, cfg=1.0)


def in_fp16(attend, q, k, v, *args, **kwargs):
    """V passes through fp16, as it does in SageAttention."""
    return attend(q, k, v.half().to(v.dtype), *args, **kwargs)


@pytest.mark.parametrize("mode", EVERY_MODE)
def test_an_fp16_attention_override_stops_with_its_cause_and_leaves_no_trace(mode):
    ours = moded(extreme(), mode)
    expected, overflowing = run(ours), ours.clone()
    overflowing.model_options["transformer_options"]["optimized_attention_override"] = in_fp16
    with pytest.raises(RuntimeError, match=r"black image.*attention"):
        run(overflowing)
    assert torch.equal(run(ours), expected)
    assert_fast_path(ours)


@pytest.mark.parametrize("mode", EVERY_MODE)
def test_a_bad_first_prompt_is_blamed_and_does_not_disable_the_block(mode):
    ours, broken = moded(narrow(), mode), text()
    broken[0][0][0, 0, 0] = torch.nan
    with pytest.raises(RuntimeError, match="conditioning"):
        sample(ours, broken)
    assert torch.equal(sample(ours), sample(moded(narrow(), mode)))
    assert_fast_path(ours)


def test_mode_off_returns_stocks_result_and_notes_the_cause():
    off = moded(extreme(dtype=torch.float16), "off")
    assert not sample(off, size=(32, 32), steps=1, cfg=1.0).isfinite().all()
    assert any("fp16" in note for note in last_status(off)["notes"])
