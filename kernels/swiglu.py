"""`SiLU(gate) * up`, optionally quantised for the next matrix product."""

from __future__ import annotations

import torch
from torch import Tensor

from . import quantize
from .backend import Refusal, jit, launch, tl
from .formats import Format, Quantized
from .operation import Operation, chunk_of, half_refusal, rows_refusal
from .quantize import store_quantized


def reference(gate: Tensor, up: Tensor, out: Tensor | Quantized) -> None:
    if isinstance(out, Quantized):
        quantize.reference(torch.nn.functional.silu(gate) * up, out)
    else:
        torch.mul(torch.nn.functional.silu(gate), up, out=out)


def refusal(gate: Tensor, up: Tensor, out: Tensor | Quantized) -> Refusal | None:
    if refused := half_refusal(gate, up) or rows_refusal(gate, up):
        return refused
    if gate.shape[-1] % 256:
        return Refusal(f"rows of {gate.shape[-1]} values are not a multiple of 256")
    return quantize.output_refusal(out) if isinstance(out, Quantized) else half_refusal(gate, out) or rows_refusal(out)


@jit("out_scale", "scale_batch")
def _swiglu(
    gate: tl.tensor, gate_batch: tl.tensor, gate_row: tl.tensor, up: tl.tensor, up_batch: tl.tensor, up_row: tl.tensor,
    out: tl.tensor, out_batch: tl.tensor, out_row: tl.tensor, out_scale: tl.tensor, scale_batch: tl.tensor,
    WIDTH: tl.constexpr, CHUNK: tl.constexpr, ROTATE: tl.constexpr,
) -> None:  # fmt: skip
    row, batch = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    gate += batch * gate_batch + row * gate_row + tl.arange(0, CHUNK)
    up += batch * up_batch + row * up_row + tl.arange(0, CHUNK)
    out += batch * out_batch + row * out_row
    chunks = ()
    for index in tl.static_range(WIDTH // CHUNK):
        gates = tl.load(gate + index * CHUNK).to(tl.float32)
        silu = (gates * tl.sigmoid(gates)).to(gate.dtype.element_ty).to(tl.float32)
        chunks += (silu * tl.load(up + index * CHUNK).to(tl.float32),)  # type: ignore[assignment]
    if out_scale is None:
        for index in tl.static_range(WIDTH // CHUNK):
            tl.store(out + index * CHUNK + tl.arange(0, CHUNK), chunks[index].to(out.dtype.element_ty))
    else:
        store_quantized(chunks, out, out_scale + batch * scale_batch + row, CHUNK, ROTATE)


def native(gate: Tensor, up: Tensor, out: Tensor | Quantized) -> None:
    batch, rows, width = gate.shape
    data, out_scale, out_format = out if isinstance(out, Quantized) else (out, None, None)
    strided = [part for tensor in (gate, up, data) for part in (tensor, *tensor.stride()[:2])]
    chunk = chunk_of(width, 4096)
    launch(
        _swiglu, (rows, batch), *strided, out_scale, 0 if out_scale is None else out_scale.stride(0),
        width, chunk, out_format is Format.ROTATED_INT8, num_warps=chunk // 256,
    )  # fmt: skip


swiglu = Operation("swiglu", reference, refusal, native)
