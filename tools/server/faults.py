"""Makes the next sampling run in this server go wrong at a chosen point."""

import itertools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import comfy.model_management
import torch

FAULTS = ("none", "cancel in capture", "out of memory")
POLLS_BEFORE_FAILING = 20  # every layer and block polls for a cancel, so this falls within the first steps

_armed = ExitStack()


def arm(fault: str) -> None:
    """Replaces whatever was armed before."""
    _armed.close()
    if fault == "cancel in capture":
        _after(torch.cuda.CUDAGraph, "capture_begin", 1, comfy.model_management.interrupt_current_processing)
    elif fault == "out of memory":
        _after(comfy.model_management, "throw_exception_if_processing_interrupted", POLLS_BEFORE_FAILING, _exhaust)


def _after(owner: object, name: str, calls: int, action: Callable[[], None]) -> None:
    original, count = getattr(owner, name), itertools.count(1)

    def watched(*args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if next(count) == calls:
            action()

    _armed.enter_context(patch.object(owner, name, watched))


def _exhaust() -> None:
    device = comfy.model_management.get_torch_device()
    if device.type != "cuda":
        raise torch.OutOfMemoryError("Out of memory, on purpose.")
    torch.empty(2 * torch.cuda.mem_get_info(device)[1], dtype=torch.uint8, device=device)
