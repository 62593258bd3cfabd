"""Holds the modes against stock ComfyUI, on whatever a test has put into the model or the run."""

import json

import torch
from kernel_cases import error
from sampling import NATIVE, assert_fast_path, moded, model, sample

from qwen_fast.model_patch.status import last_status

MODES = ("exact", "fast")
CLOSE = 0.03  # between two 16-bit runs that round differently
CLOSE_IN_8_BITS = 0.04  # an H100 gives up to 0.036
DTYPE = {} if NATIVE else {"dtype": torch.float32}  # most CPUs emulate bf16


def narrow(blocks=2, **options):
    return model(blocks, **DTYPE | options)


def assert_matches(mode, actual, expected, tolerance=CLOSE):
    found = error(actual, expected)
    print(f"error {found:.4f} of {tolerance}")  # `-rP` shows it
    assert torch.equal(actual, expected) if mode == "exact" else found <= tolerance, f"{mode} is {found:.2%} off"


def assert_differs(patched, plain):
    """By enough that a mode which dropped the patch could not pass as close."""
    assert error(plain, patched) > 2 * CLOSE


def follow_stock(patcher, run=sample, *, unlike=None, graphs=True):
    """Both modes give stock's result on our block. Returns that result, which must differ from `unlike`."""
    expected = run(patcher)
    if unlike is not None:
        assert_differs(expected, unlike)
    for mode in MODES:
        ours = moded(patcher, mode)
        assert_matches(mode, run(ours), expected)
        assert_fast_path(ours, graphs)
    return expected


def leave_to_stock(patcher, reason, *, unlike=None):
    """Both modes give stock's very bits on stock's block, and the status holds `reason`."""
    expected = sample(patcher)
    if unlike is not None:
        assert_differs(expected, unlike)
    for mode in MODES:
        ours = moded(patcher, mode)
        assert torch.equal(sample(ours), expected)
        assert_stock_ran(ours, reason)


def assert_stock_ran(patcher, reason):
    status = last_status(patcher)
    assert status["blocks"]["pack"] == 0 < status["blocks"]["stock"], status
    assert reason in json.dumps(status["features"]), status
