"""The text encoder's residual sum and norm. The stream stays in fp32, and the norm is rounded once, to 16 bits."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .backend import Refusal, jit, launch, tl
from .operation import Operation, half_refusal

WIDEST = 4096  # one size serves both towers, so there is one kernel to compile


class Norm(NamedTuple):
    """LayerNorm if it has a bias, and otherwise RMSNorm. The tensors are fp32."""

    weight: Tensor
    bias: Tensor | None
    eps: float


def reference(stream: Tensor, update: Tensor | None, norm: Norm, out: Tensor) -> None:
    """`update` is first added to `stream`, in place. It may be `out`."""
    if update is not None:
        stream += update
    if norm.bias is None:
        out.copy_(torch.nn.functional.rms_norm(stream, norm.weight.shape, norm.weight, norm.eps))
    else:
        out.copy_(torch.nn.functional.layer_norm(stream, norm.weight.shape, *norm))


def refusal(stream: Tensor, update: Tensor | None, norm: Norm, out: Tensor) -> Refusal | None:
    if refused := half_refusal(out, update):
        return refused
    if not all(x is None or x.is_contiguous() for x in (stream, update, norm.weight, norm.bias, out)):
        return Refusal("an operand is not contiguous")
    return Refusal(f"rows are wider than {WIDEST}") if len(norm.weight) > WIDEST else None


@jit("adds", "centres")
def _residual_norm(
    stream: tl.tensor, update: tl.tensor, adds: tl.tensor, weight: tl.tensor, bias: tl.tensor, centres: tl.tensor,
    eps: tl.tensor, out: tl.tensor, width: tl.tensor, WIDEST: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, WIDEST)
    place, inside = tl.program_id(0).to(tl.int64) * width + column, column < width
    x = tl.load(stream + place, inside, 0.0)
    if adds != 0:
        x += tl.load(update + place, inside, 0.0).to(tl.float32)
        tl.store(stream + place, x, inside)
    if centres != 0:
        x = tl.where(inside, x - tl.sum(x) / width, 0.0)
    normed = x * tl.rsqrt(tl.sum(x * x) / width + eps) * tl.load(weight + column, inside)
    if centres != 0:
        normed += tl.load(bias + column, inside)
    tl.store(out + place, normed.to(out.dtype.element_ty), inside)


def native(stream: Tensor, update: Tensor | None, norm: Norm, out: Tensor) -> None:
    weight, bias, eps = norm
    launch(
        _residual_norm, (out.numel() // len(weight),), stream, out if update is None else update,
        int(update is not None), weight, weight if bias is None else bias, int(bias is not None), eps, out,
        len(weight), WIDEST, num_warps=8,
    )  # fmt: skip


residual_norm = Operation("residual_norm", reference, refusal, native)
