"""What every operation is made of, and the checks that most of them share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, ParamSpec

import torch
from torch import Tensor

from .backend import Refusal, device_refusal

P = ParamSpec("P")
HALF_TYPES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Eager(Generic[P]):
    """A step in plain PyTorch. Whether it allocates memory decides how safely a CUDA graph can record it."""

    function: Callable[P, None]
    allocates: bool
    calls_cublas: bool = False  # which, from PyTorch 2.15 on, allocates a workspace


def eager(*, allocates: bool, calls_cublas: bool = False) -> Callable[[Callable[P, None]], Eager[P]]:
    return lambda function: Eager(function, allocates, calls_cublas)


@dataclass(frozen=True)
class Operation(Generic[P]):
    """Three functions with one signature. Both implementations write into buffers that the caller owns."""

    feature: str
    reference: Callable[P, None]
    refusal: Callable[P, Refusal | None]
    native: Callable[P, None]

    @property
    def fallback(self) -> Eager[P]:
        """References are written for clarity, so each makes temporary tensors."""
        return Eager(self.reference, allocates=True)


def half_refusal(first: Tensor, *others: Tensor | None) -> Refusal | None:
    """Refuses all but fp16 or bf16 operands of one type, on one supported card."""
    if refusal := device_refusal(first.device):
        return refusal
    if first.dtype not in HALF_TYPES:
        name = str(first.dtype).removeprefix("torch.")
        return Refusal(f"the model computes in {name}, and the kernels take bf16 or fp16", "Run the model in bf16.")
    if any(other is not None and (other.dtype != first.dtype or other.device != first.device) for other in others):
        return Refusal("the operands differ in type or device")
    return Refusal("the input is empty") if first.numel() == 0 else None


def rows_refusal(*tensors: Tensor | None) -> Refusal | None:
    if any(tensor is not None and tensor.stride(-1) != 1 for tensor in tensors):
        return Refusal("an operand's rows are not contiguous")
    return None


def chunk_of(width: int, limit: int) -> int:
    """The largest power of two, up to `limit`, that divides `width`."""
    return min(width & -width, limit)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step
