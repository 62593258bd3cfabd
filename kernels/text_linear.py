"""Up to three linear layers over the same few rows in one launch, each reading its weight where it lies.

The text stream is short, so its products are bound by launches and by reading weights. 8-bit weights are read as
they are stored. A layer's result is the same whether it runs alone or with others.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from . import epilogue
from .backend import Refusal, jit, launch, tl
from .epilogue import finish, gelu_tanh
from .formats import FP8_TYPES, Quantized, Weight, as_bits, decode_as
from .low_rank import STEP
from .operation import Operation, ceil_div, half_refusal, rows_refusal

ROWS, COLUMNS, DEPTH = 64, 64, 128


def reference(x: Tensor | Quantized, weights: Sequence[Weight], outs: Sequence[Tensor], gelu: bool = False) -> None:
    for weight, out in zip(weights, outs, strict=True):
        epilogue.linear(x, weight, out, gelu)


def _layout(weight: Weight, out: Tensor) -> list[object]:
    return [None if part is None else (part.dtype, part.shape, part.stride()) for part in (*weight[:3], out)]


def refusal(
    x: Tensor | Quantized, weights: Sequence[Weight], outs: Sequence[Tensor], gelu: bool = False
) -> Refusal | None:
    data, matrix = x.data if isinstance(x, Quantized) else x, weights[0].data
    if refused := half_refusal(*outs) or rows_refusal(data, *outs):
        return refused
    if matrix.dtype not in ((data.dtype,) if isinstance(x, Quantized) else (data.dtype, torch.int8, *FP8_TYPES)):
        return Refusal("the weight's type does not go with the input's")
    if matrix.shape[0] % COLUMNS or matrix.shape[1] % DEPTH or not matrix.is_contiguous():
        return Refusal(f"the weight is not a contiguous multiple of {COLUMNS} by {DEPTH}")
    first = _layout(weights[0], outs[0])
    if len(weights) > 3 or any(_layout(*pair) != first for pair in zip(weights[1:], outs[1:], strict=True)):
        return Refusal("the layers differ in format or shape")
    return None


@jit()
def _pick(layer: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    if layer == 1:
        first = second
    if layer == 2:
        first = third
    return first


@jit("x_scale", "x_scale_batch", "rows", "gelu", "parts")
def _text_linear(
    x: tl.tensor, x_batch: tl.tensor, x_row: tl.tensor, x_scale: tl.tensor, x_scale_batch: tl.tensor,
    weight: tl.tensor, bias: tl.tensor, scale: tl.tensor, out: tl.tensor,
    weight_1: tl.tensor, bias_1: tl.tensor, scale_1: tl.tensor, out_1: tl.tensor,
    weight_2: tl.tensor, bias_2: tl.tensor, scale_2: tl.tensor, out_2: tl.tensor,
    projected: tl.tensor, up: tl.tensor, rank: tl.tensor, projected_1: tl.tensor, up_1: tl.tensor, rank_1: tl.tensor,
    projected_2: tl.tensor, up_2: tl.tensor, rank_2: tl.tensor, parts: tl.tensor,
    out_batch: tl.tensor, out_row: tl.tensor, rows: tl.tensor, width: tl.tensor, depth: tl.tensor, gelu: tl.tensor,
    ROW_SCALES: tl.constexpr, INTEGER: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    layer = tl.program_id(1) // (width // COLUMNS)
    weight, out = _pick(layer, weight, weight_1, weight_2), _pick(layer, out, out_1, out_2)
    if bias is not None:
        bias = _pick(layer, bias, bias_1, bias_2)
    if scale is not None:
        scale = _pick(layer, scale, scale_1, scale_2)
    batch = tl.program_id(2).to(tl.int64)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[None, :]
    column = tl.program_id(1) % (width // COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)[:, None]

    # The product is transposed, which makes the weight the operand that tensor cores take from registers.
    x += batch * x_batch + row * x_row + tl.arange(0, DEPTH)[:, None]
    weight += column * depth + tl.arange(0, DEPTH)[None, :]
    total = tl.zeros((COLUMNS, ROWS), tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32)
    for start in range(0, depth, DEPTH):
        tokens = tl.load(x + start, row < rows, 0.0)
        matrix = tl.load(weight + start)
        if x_scale is None:
            matrix = matrix.to(tokens.dtype) if INTEGER else decode_as(matrix, tokens.dtype)
        total = tl.dot(matrix, tokens, total, out_dtype=total.dtype)
    if x_scale is not None:
        x_scale = tl.load(x_scale + batch * x_scale_batch + row, row < rows)
    result = finish(total, x_scale, scale, bias, column, ROW_SCALES)
    if up is not None:
        projected, up = _pick(layer, projected, projected_1, projected_2), _pick(layer, up, up_1, up_2)
        rank = tl.multiple_of(_pick(layer, rank, rank_1, rank_2), STEP)
        projected += (batch * rows + row) * parts * rank + tl.arange(0, STEP)[:, None]
        up += column * rank + tl.arange(0, STEP)[None, :]
        for term in range(0, parts * rank, STEP):
            factor = tl.load(up + tl.multiple_of(term % rank, STEP))
            result = tl.dot(factor, tl.load(projected + term, row < rows, 0.0), result)
    if gelu != 0:
        result = gelu_tanh(result, False)
    tl.store(out + batch * out_batch + row * out_row + column, result.to(out.dtype.element_ty), row < rows)


def _lora_operands(weights: Sequence[Weight]) -> list[Tensor | int | None]:
    """Three layers' projections, up factors and ranks, then the parts. A layer without a LoRA has rank 0."""
    loras = [weight.lora for weight in weights]
    some = next(filter(None, loras), None)
    if some is None or some.projected is None:
        return [*[None, None, 0] * 3, 0]
    layers = [(lora.projected, lora.up, lora.rank) if lora else (some.projected, some.up, 0) for lora in loras]
    return [*(part for layer in (layers * 3)[:3] for part in layer), some.projected.shape[-1] // some.rank]


def native(x: Tensor | Quantized, weights: Sequence[Weight], outs: Sequence[Tensor], gelu: bool = False) -> None:
    data, x_scale = x[:2] if isinstance(x, Quantized) else (x, None)
    batch, rows, depth = data.shape
    width = outs[0].shape[-1]
    step, stages = (DEPTH, 4) if weights[0].data.itemsize == 1 else (DEPTH // 2, 6)  # 96 KiB of shared memory at most
    layers = [
        (weight.data if x_scale is not None else as_bits(weight.data), as_bits(weight.bias), weight.scale, out)
        for weight, out in zip(weights, outs, strict=True)
    ]
    launch(
        _text_linear, (ceil_div(rows, ROWS), len(layers) * width // COLUMNS, batch),
        data, *data.stride()[:2], x_scale, 0 if x_scale is None else x_scale.stride(0),
        *(part for layer in (layers * 3)[:3] for part in layer), *_lora_operands(weights),
        *outs[0].stride()[:2], rows, width, depth, int(gelu),
        epilogue.has_row_scales(weights[0]), weights[0].data.dtype == torch.int8, ROWS, COLUMNS, step,
        num_stages=stages,
    )  # fmt: skip


text_linear = Operation("text_linear", reference, refusal, native)
text_qkv = replace(text_linear, feature="text_qkv")
