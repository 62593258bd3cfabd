"""How comfy-kitchen packs a weight, and how to read it back in PyTorch and in Triton.

nvfp4: e2m1 codes, the high nibble first; an e4m3 scale for each block, in cuBLAS's tiles; one scale for the weight.
mxfp8: e4m3 codes; a power of two for each block, in the same tiles.
w4a4: signed nibbles; a scale for each row.
w4a8: nibbles that index a codebook; an e4m3 or fp32 scale for each block, row after row; a scale for each row.

The last two are Hadamard-rotated, and their values are whole numbers that fit int8.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .backend import Refusal, device_refusal, jit, tl
from .formats import ROTATION_GROUP, Weight, as_bits, decode

TILE_ROWS = 128  # of cuBLAS's tiles of scales, which are four blocks wide
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Layout(NamedTuple):
    name: str
    bits: int  # of a code
    block: int  # values that share a block scale; 0 if there is none
    rotated: bool = False

    def shape(self, weight: Weight) -> tuple[int, int]:
        return len(weight.data), weight.data.shape[1] * 8 // self.bits


NVFP4, MXFP8 = Layout("nvfp4", 4, 16), Layout("mxfp8", 8, 32)
W4A4, W4A8 = Layout("w4a4", 4, 0, rotated=True), Layout("w4a8", 4, 16, rotated=True)


def fits(weight: Weight, layout: Layout, rows: int, width: int) -> bool:
    """Whether the parts are those of such a matrix, with no padding."""

    def count(part: Tensor | None) -> int:
        return 0 if part is None else part.numel()

    if rows % TILE_ROWS or width % ROTATION_GROUP or layout.block % 8 or weight.data.ndim != 2:
        return False
    scales = rows if layout.rotated else int(layout == NVFP4)
    blocks = rows * width // layout.block if layout.block else 0
    counted = (count(weight.scale), count(weight.block_scale)) == (scales, blocks) and count(weight.codebook) in (0, 16)
    in_fp32 = weight.scale is None or weight.scale.dtype == torch.float32
    return counted and in_fp32 and layout.shape(weight) == (rows, width)


def packed_refusal(weight: Weight, layout: Layout) -> Refusal | None:
    parts = (weight.data, weight.scale, weight.block_scale, weight.codebook)
    if weight.data.data_ptr() % 4 or not all(part is None or part.is_contiguous() for part in parts):
        return Refusal("the weight is not contiguous")
    return device_refusal(weight.data.device)


def unpacked(weight: Weight, layout: Layout) -> Tensor:
    """In fp32. A rotated layout gives its whole numbers, without the rows' scales."""
    codes = weight.data.view(torch.uint8)
    if layout.bits == 4:
        nibbles = [codes >> 4, codes & 15] if layout == NVFP4 else [codes & 15, codes >> 4]
        codes = torch.stack(nibbles, -1).flatten(1).int()
    if layout == W4A4:
        return ((codes ^ 8) - 8).float()
    assert weight.block_scale is not None
    if layout == NVFP4:
        assert weight.scale is not None
        levels = torch.tensor([*E2M1, *(-level for level in E2M1)], device=codes.device)[codes]
        steps = _untiled(weight.block_scale.float(), len(codes)) * weight.scale
    elif layout == MXFP8:
        levels = weight.data.float()
        steps = (_untiled(weight.block_scale.view(torch.uint8), len(codes)).int() << 23).view(torch.float32)
    else:
        levels = codes - 8.0 if weight.codebook is None else weight.codebook.float()[codes]
        steps = weight.block_scale.float()
    values = levels * steps.repeat_interleave(layout.block, 1)
    return values.round().clamp(-127, 127) if layout.rotated else values


def _untiled(scales: Tensor, rows: int) -> Tensor:
    """Within a tile, the four rows that are 32 apart lie together."""
    return scales.reshape(rows // TILE_ROWS, -1, 32, 4, 4).permute(0, 3, 2, 1, 4).reshape(rows, -1)


def operands(weight: Weight, layout: Layout) -> tuple[Tensor | None, ...]:
    """The pointers that `load_eights` takes."""
    blocks = weight.block_scale
    blocks = blocks.view(torch.uint8) if blocks is not None and layout == MXFP8 else as_bits(blocks)
    return weight.data.view(torch.int32), weight.scale, blocks, weight.codebook


@jit()
def _step(
    scale: tl.tensor, block_scale: tl.tensor, row: tl.tensor, block: tl.tensor, blocks: tl.tensor, NAME: tl.constexpr
) -> tl.tensor:
    if NAME == "w4a8":
        step = decode(tl.load(block_scale + row * blocks + block)).to(tl.float32)
    else:
        tile = row // 128 * (blocks // 4) + block // 4
        stored = tl.load(block_scale + tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4)
        if NAME == "nvfp4":
            step = decode(stored).to(tl.float32) * tl.load(scale)
        else:
            step = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return step


@jit()
def _level(words: tl.tensor, codebook: tl.tensor, INDEX: tl.constexpr, NAME: tl.constexpr) -> tl.tensor:
    """Of the code that is `INDEX` places after the start of the word that `words` points at."""
    if NAME == "mxfp8":
        level = decode((tl.load(words + INDEX // 4) >> (INDEX % 4 * 8)).to(tl.int8))
    elif NAME == "nvfp4":  # in fp16's bit positions the value is 2**14 too small
        code = tl.load(words) >> ((INDEX ^ 1) * 4)
        level = (((code & 7) << 9) | ((code & 8) << 12)).to(tl.int16).to(tl.float16, bitcast=True) * 16384
    elif NAME == "w4a4":
        level = (((tl.load(words) >> (INDEX * 4)) & 15) ^ 8) - 8
    elif codebook is None:
        level = ((tl.load(words) >> (INDEX * 4)) & 15) - 8
    else:
        level = tl.load(codebook + ((tl.load(words) >> (INDEX * 4)) & 15))
    return level.to(tl.float32)


@jit()
def _every_other(values: tl.tuple, FIRST: tl.constexpr) -> tl.tensor:
    return tl.join(tl.join(values[FIRST], values[FIRST + 4]), tl.join(values[FIRST + 2], values[FIRST + 6]))


@jit()
def load_eights(
    stored: tl.tensor, scale: tl.tensor, block_scale: tl.tensor, codebook: tl.tensor,
    row: tl.tensor, column: tl.tensor, width: tl.tensor, NAME: tl.constexpr, BITS: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """In fp32 and not yet rounded, the eight values from each `column` on, for the caller to reshape.

    Joining keeps all eight in one thread, which so reads their word and their scale once.
    """
    words = stored + (row * width + column) // (32 // BITS)
    step = 1.0 if block_scale is None else _step(scale, block_scale, row, column // BLOCK, width // BLOCK, NAME)
    values = ()
    for index in tl.static_range(8):
        values += (_level(words, codebook, index, NAME) * step,)  # type: ignore[assignment]
    return tl.join(_every_other(values, 0), _every_other(values, 1))
