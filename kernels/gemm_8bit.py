"""The image stream's matrix product on fp8 or int8 tensor cores, with scales, bias, LoRA and GELU in its epilogue."""

from __future__ import annotations

from torch import Tensor

from . import epilogue
from .backend import Refusal, card, descriptor, fp8_dot, jit, launch, tl
from .cards import Card, Tile
from .epilogue import finish, gelu_tanh
from .formats import Quantized, Weight, as_bits, unprefetched
from .operation import Operation, ceil_div, half_refusal, rows_refusal

RANKS = 64  # of a LoRA, in one product
TUNED: dict[tuple[Card, bool], Tile] = {}  # the int8 product's, by card and by whether the layer has a LoRA


def tile_for(gpu: Card, weight: Weight) -> Tile:
    """Another tile may add up fp8 in another order, so that product always takes the table's."""
    tuned = None if weight.data.is_floating_point() else TUNED.get((gpu, weight.lora is not None))
    return tuned or gpu.kind.tiles[0]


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
    ROW_SCALES: tl.constexpr, GELU: tl.constexpr, INTEGER: tl.constexpr, SCALED_DOT: tl.constexpr,
    TMA: tl.constexpr, OVERLAP: tl.constexpr, TILE_STAGES: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, RANKS: tl.constexpr,
) -> None:  # fmt: skip
    down, across = tl.cdiv(rows, ROWS), width // COLUMNS
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), num_stages=TILE_STAGES, flatten=OVERLAP):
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
                tokens = unprefetched(tl.load(x + row.to(tl.int64) * x_row + along[None, :], row < rows, 0.0))
                matrix = tl.load(weight + column * depth + along[:, None])
            if SCALED_DOT:  # each 32 values have a scale, whose code 127 means 1
                ones = tl.full((ROWS, DEPTH // 32), 127, tl.uint8), tl.full((COLUMNS, DEPTH // 32), 127, tl.uint8)
                total = tl.dot_scaled(tokens, ones[0], "e4m3", matrix, ones[1], "e4m3", total)
            else:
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
    multiply(tile_for(card(out.device), weight), x, weight, out, gelu)


def multiply(tile: Tile, x: Quantized, weight: Weight, out: Tensor, gelu: bool = False) -> None:
    gpu, integer = card(out.device), not x.data.is_floating_point()
    rows, (width, depth) = out.shape[1], weight.data.shape
    tiles = ceil_div(rows, tile.rows) * (width // tile.columns)
    up, projected, rank = (weight.lora.up, weight.lora.projected, weight.lora.rank) if weight.lora else (None, None, 0)
    # Triton can overlap a tile's end with the next one's start, but a second product there slows the whole loop.
    overlap = tile.resident and weight.lora is None
    tile_stages = 1 if tile.tma and not tile.resident else None  # or the result gets shared memory of its own
    for item, (tokens, scales, result) in enumerate(zip(x.data, x.scale, out, strict=True)):
        operands = (tokens, weight.data, result)
        if tile.tma:
            operands = (
                descriptor(tokens, tile.rows, tile.depth),
                descriptor(weight.data, tile.columns, tile.depth),
                descriptor(result, tile.rows, tile.columns),
            )
        launch(
            _gemm_8bit, (min(tiles, gpu.processors) if tile.resident else tiles,), *operands,
            scales, weight.scale, as_bits(weight.bias), None if projected is None else projected[item], up, rank,
            tokens.stride(0), result.stride(0), rows, width, depth,
            epilogue.has_row_scales(weight), gelu, integer, not integer and fp8_dot(gpu) == "scaled",
            tile.tma, overlap, tile_stages, *tile[:3], RANKS,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip


gemm_8bit = Operation("gemm_8bit", reference, refusal, native)
