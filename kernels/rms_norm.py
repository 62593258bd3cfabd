"""The text encoder's residual sum and RMSNorm. The stream stays in fp32, and the norm is rounded once, to 16 bits."""

from __future__ import annotations

import torch
from torch import Tensor

from .backend import Refusal, jit, launch, tl
from .operation import Operation, half_refusal

WIDEST = 4096  # one size serves both towers, so there is one kernel to compile


def reference(stream: Tensor, update: Tensor | None, weight: Tensor, eps: float, out: Tensor) -> None:
    """`update` is first added to `stream`, in place. It may be `out`."""
    if update is not None:
        stream += update
    out.copy_(torch.nn.functional.rms_norm(stream, weight.shape, weight, eps))


def refusal(stream: Tensor, update: Tensor | None, weight: Tensor, eps: float, out: Tensor) -> Refusal | None:
    if refused := half_refusal(out, update):
        return refused
    if not all(x is None or x.is_contiguous() for x in (stream, update, weight, out)):
        return Refusal("an operand is not contiguous")
    return Refusal(f"rows are wider than {WIDEST}") if len(weight) > WIDEST else None


@jit("adds")
def _rms_norm(
    stream: tl.tensor, update: tl.tensor, adds: tl.tensor, weight: tl.tensor, eps: tl.tensor, out: tl.tensor,
    width: tl.tensor, WIDEST: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, WIDEST)
    place, inside = tl.program_id(0).to(tl.int64) * width + column, column < width
    x = tl.load(stream + place, inside, 0.0)
    if adds != 0:
        x += tl.load(update + place, inside, 0.0).to(tl.float32)
        tl.store(stream + place, x, inside)
    normed = x * tl.rsqrt(tl.sum(x * x) / width + eps) * tl.load(weight + column, inside)
    tl.store(out + place, normed.to(out.dtype.element_ty), inside)


def native(stream: Tensor, update: Tensor | None, weight: Tensor, eps: float, out: Tensor) -> None:
    launch(
        _rms_norm, (out.numel() // len(weight),), stream, out if update is None else update, int(update is not None),
        weight, eps, out, len(weight), WIDEST, num_warps=8,
    )  # fmt: skip


rms_norm = Operation("rms_norm", reference, refusal, native)
