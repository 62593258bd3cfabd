"""The image stream's matrix product on fp8 or int8 tensor cores, with scales, bias, LoRA and GELU in its epilogue."""

from __future__ import annotations

from torch import Tensor

from . import epilogue
from .backend import Card, Refusal, card, descriptor, jit, launch, tl
from .cards import Tile
from .epilogue import finish, gelu_tanh
from .formats import Quantized, Weight, as_bits
from .operation import Operation, ceil_div, half_refusal, rows_refusal

RANKS = 64  # of a LoRA, in one product


def tile_for(gpu: Card) -> Tile:
    return gpu.kind.tile


def reference(x: Quantized, weight: Weight, out: Tensor, gelu: bool = False) -> None:
    epilogue.linear(x, weight, out, gelu)


def refusal(x: Quantized, weight: Weight, out: Tensor, gelu: bool = False) -> Refusal | None:
    if refused := half_refusal(out) or rows_refusal(x.data, x.scale, out):
        return refused
    if weight.data.dtype != x.data.dtype:
        return Refusal("the weight's type does not go with the input's")
    if weight.data.shape[0] % 256 or weight.data.shape[1] % 128 or not weight.data.is_contiguous():
        return Refusal("the weight is not a contiguous multiple of 256 by 128")
    if any(t.data_ptr() % 16 or t.stride(-2) % 16 for t in (x.data, weight.data, out)):
        return Refusal("an operand is not aligned to 16 bytes")
    return None


@jit("x_scale", "rows")
def _gemm_8bit(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, x_scale: tl.tensor, weight_scale: tl.tensor, bias: tl.tensor,
    projected: tl.tensor, up: tl.tensor, rank: tl.tensor,
    x_row: tl.tensor, out_row: tl.tensor, rows: tl.tensor, width: tl.tensor, depth: tl.tensor,
    ROW_SCALES: tl.constexpr, GELU: tl.constexpr, INTEGER: tl.constexpr, TMA: tl.constexpr, OVERLAP: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, RANKS: tl.constexpr,
) -> None:  # fmt: skip
    down, across = tl.cdiv(rows, ROWS), width // COLUMNS
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=OVERLAP):
        # Tiles go down bands of eight, so that those in flight share their operands in the L2 cache.
        band = tile // (8 * across) * 8
        height = tl.minimum(down - band, 8)
        top = (band + tile % (8 * across) % height) * ROWS
        left = tile % (8 * across) // height * COLUMNS
        row = top + tl.arange(0, ROWS)[:, None]
        column = left + tl.arange(0, COLUMNS)[None, :]
        total = tl.zeros((ROWS, COLUMNS), tl.int32 if INTEGER else tl.float32)
        for step in range(depth // DEPTH):
            if TMA:
                tokens, matrix = x.load([top, step * DEPTH]), weight.load([left, step * DEPTH]).T
            else:
                along = step * DEPTH + tl.arange(0, DEPTH)
                tokens = tl.load(x + row.to(tl.int64) * x_row + along[None, :], row < rows, 0.0)
                matrix = tl.load(weight + column * depth + along[:, None])
            total = tl.dot(tokens, matrix, total, out_dtype=total.dtype)
        result = finish(total, tl.load(x_scale + row, row < rows), weight_scale, bias, column, ROW_SCALES)
        if up is not None:
            for start in tl.range(0, rank, RANKS, num_stages=1):
                term = start + tl.arange(0, RANKS)
                first = tl.load(projected + row * rank + term[None, :], (row < rows) & (term[None, :] < rank), 0.0)
                result = tl.dot(first, tl.load(up + column * rank + term[:, None], term[:, None] < rank, 0.0), result)
        if GELU:
            result = gelu_tanh(result, True)
        if TMA:
            out.store([top, left], result.to(out.dtype))
        else:
            tl.store(out + row.to(tl.int64) * out_row + column, result.to(out.dtype.element_ty), row < rows)


def native(x: Quantized, weight: Weight, out: Tensor, gelu: bool = False) -> None:
    gpu = card(out.device)
    tile = tile_for(gpu)
    rows, (width, depth) = out.shape[1], weight.data.shape
    tiles = ceil_div(rows, tile.rows) * (width // tile.columns)
    up, projected, rank = (weight.lora.up, weight.lora.projected, weight.lora.rank) if weight.lora else (None, None, 0)
    # Triton can overlap a tile's end with the next one's start, but a second product there slows the whole loop.
    overlap = tile.tma and weight.lora is None
    for item, (tokens, scales, result) in enumerate(zip(x.data, x.scale, out, strict=True)):
        operands = (tokens, weight.data, result)
        if tile.tma:
            operands = (
                descriptor(tokens, tile.rows, tile.depth),
                descriptor(weight.data, tile.columns, tile.depth),
                descriptor(result, tile.rows, tile.columns),
            )
        launch(
            _gemm_8bit, (min(tiles, gpu.processors) if tile.tma else tiles,), *operands,
            scales, weight.scale, as_bits(weight.bias), None if projected is None else projected[item], up, rank,
            tokens.stride(0), result.stride(0), rows, width, depth,
            epilogue.has_row_scales(weight), gelu, not tokens.dtype.is_floating_point, tile.tma,
            overlap, *tile[:3], RANKS,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip


gemm_8bit = Operation("gemm_8bit", reference, refusal, native)
