"""`SiLU(gate) * up` for rows of any width, rounded once. `swiglu` can quantise, but is compiled for each width."""

from __future__ import annotations

import torch
from torch import Tensor

from .backend import Refusal, jit, launch, tl
from .operation import Operation, ceil_div, half_refusal

CHUNK = 2048


def reference(gate: Tensor, up: Tensor, out: Tensor) -> None:
    out.copy_(torch.nn.functional.silu(gate.float()) * up)


def refusal(gate: Tensor, up: Tensor, out: Tensor) -> Refusal | None:
    if refused := half_refusal(gate, up, out):
        return refused
    return None if all(x.is_contiguous() for x in (gate, up, out)) else Refusal("an operand is not contiguous")


@jit()
def _flat_swiglu(gate: tl.tensor, up: tl.tensor, out: tl.tensor, count: tl.tensor, CHUNK: tl.constexpr) -> None:
    place = tl.program_id(0).to(tl.int64) * CHUNK + tl.arange(0, CHUNK)
    gates = tl.load(gate + place, place < count, 0.0).to(tl.float32)
    product = gates * tl.sigmoid(gates) * tl.load(up + place, place < count, 0.0).to(tl.float32)
    tl.store(out + place, product.to(out.dtype.element_ty), place < count)


def native(gate: Tensor, up: Tensor, out: Tensor) -> None:
    launch(_flat_swiglu, (ceil_div(out.numel(), CHUNK),), gate, up, out, out.numel(), CHUNK, num_warps=8)


flat_swiglu = Operation("swiglu", reference, refusal, native)
