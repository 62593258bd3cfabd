"""How GGUF packs a weight, and how to read it back in PyTorch and in Triton.

A row is a run of blocks. A value is `step * scale * (level - zero) - floor * minimum`: `step` and `floor` are a
block's fp16 numbers, and the K types add a small integer `scale` and `minimum` for each 16 or 32 values. In fp32 only
the subtraction rounds, so both readers give the same bits.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .backend import Refusal, jit, tl
from .formats import decode

COLUMNS = 256  # rows must be a multiple of this, which is the longest block


class Plane(NamedTuple):
    """Some bits of a block's integers. Each `span` of them takes one field of `span` bytes, the lowest field first."""

    at: int
    bits: int
    span: int

    def read(self, blocks: Tensor, count: int) -> Tensor:
        stored = blocks[:, self.at : self.at + count * self.bits // 8].unflatten(1, (-1, 1, self.span))
        shifts = torch.arange(0, 8, self.bits, dtype=torch.uint8, device=blocks.device)[:, None]
        return torch.flatten((stored >> shifts) & (2**self.bits - 1), 1)


class Packing(NamedTuple):
    """One GGUF type. Positions are in bytes from the start of a block."""

    name: str
    values: int  # in a block
    size: int  # of a block
    planes: tuple[Plane, ...] = ()  # of the levels, low bits first
    zero: int = 0
    step_at: int = 0
    floor_at: int | None = None
    dtype: torch.dtype = torch.int16  # what a kernel loads; a block is aligned to two bytes and no more

    def width(self, stored: Tensor) -> int:
        return stored.shape[1] // self.size * self.values


PACKINGS = {
    packing.name: packing
    for packing in (
        Packing("F32", 1, 4, dtype=torch.float32),
        Packing("F16", 1, 2, dtype=torch.float16),
        Packing("BF16", 1, 2, dtype=torch.bfloat16),
        Packing("Q8_0", 32, 34, (Plane(2, 8, 32),)),
        Packing("Q4_0", 32, 18, (Plane(2, 4, 16),), zero=8),
        Packing("Q4_1", 32, 20, (Plane(4, 4, 16),), floor_at=2),
        Packing("Q5_0", 32, 22, (Plane(6, 4, 16), Plane(2, 1, 1)), zero=16),
        Packing("Q5_1", 32, 24, (Plane(8, 4, 16), Plane(4, 1, 1)), floor_at=2),
        Packing("Q2_K", 256, 84, (Plane(16, 2, 32),), step_at=80, floor_at=82),
        Packing("Q3_K", 256, 110, (Plane(32, 2, 32), Plane(0, 1, 32)), zero=4, step_at=108),
        Packing("Q4_K", 256, 144, (Plane(16, 4, 32),), floor_at=2),
        Packing("Q5_K", 256, 176, (Plane(48, 4, 32), Plane(16, 1, 32)), floor_at=2),
        Packing("Q6_K", 256, 210, (Plane(0, 4, 64), Plane(128, 2, 32)), zero=32, step_at=208),
    )
}


def plain_packing(dtype: torch.dtype) -> Packing:
    """For a weight of ordinary numbers, whatever file it is from."""
    return Packing("plain", 1, dtype.itemsize, dtype=dtype)


def packed_refusal(stored: Tensor, packing: Packing) -> Refusal | None:
    if packing.width(stored) % COLUMNS or not stored.is_contiguous() or stored.data_ptr() % packing.dtype.itemsize:
        return Refusal(f"the packed rows are not contiguous, aligned and a multiple of {COLUMNS} values")
    return None


def unpacked(stored: Tensor, packing: Packing) -> Tensor:
    """A matrix of bytes as one of fp32 values."""
    if not packing.planes:
        return stored.view(packing.dtype).float()
    blocks = stored.reshape(-1, packing.size)
    levels = _joined(blocks, packing.planes, packing.values)
    levels = levels.view(torch.int8) - packing.zero
    scales, minimums = _scales(blocks, packing.name)
    values: Tensor = (_number(blocks, packing.step_at) * scales)[..., None] * levels.unflatten(1, (scales.shape[1], -1))
    if packing.floor_at is not None:
        values -= (_number(blocks, packing.floor_at) * minimums)[..., None]
    return values.view(len(stored), -1)


def _number(blocks: Tensor, at: int) -> Tensor:
    return blocks[:, at : at + 2].view(torch.float16).float()


def _joined(blocks: Tensor, planes: tuple[Plane, ...], count: int) -> Tensor:
    low, *high = (plane.read(blocks, count) for plane in planes)
    return low | high[0] << planes[0].bits if high else low


def _scales(blocks: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """Each block's scales and minimums."""
    one = blocks.new_ones(1, 1, dtype=torch.int8)
    if name == "Q2_K":
        return blocks[:, :16] & 15, blocks[:, :16] >> 4
    if name == "Q3_K":
        return _joined(blocks, (Plane(96, 4, 8), Plane(104, 2, 4)), 16).view(torch.int8) - 32, one
    if name == "Q6_K":
        return blocks[:, 192:208].view(torch.int8), one
    if name in ("Q4_K", "Q5_K"):  # six bits each; the last four keep their top two above the first four
        scales, minimums, rest = blocks[:, 4:16].split(4, 1)
        return (
            torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], 1),
            torch.cat([minimums & 63, rest >> 4 | minimums >> 6 << 4], 1),
        )
    return one, -one  # Q4_1 and Q5_1 add their floor


@jit()
def _byte(block: tl.tensor, at: tl.tensor) -> tl.tensor:
    return (tl.load(block + at // 2).to(tl.int32) >> (at % 2 * 8)) & 255


@jit()
def _half(block: tl.tensor, AT: tl.constexpr) -> tl.tensor:
    return tl.load(block + AT // 2).to(tl.float16, bitcast=True).to(tl.float32)


@jit()
def _word(pair: tl.tensor) -> tl.tensor:
    return (tl.load(pair).to(tl.int32) & 0xFFFF) | (tl.load(pair + 1).to(tl.int32) << 16)


@jit()
def _plane(block: tl.tensor, first: tl.tensor, AT: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr) -> tl.tensor:
    """`Plane.read` for the eight values from `first` on. They come as the bytes of two words, on a new last axis."""
    if SPAN == 1:  # the product moves each of four bits to a byte of its own
        bits = _byte(block, AT + first // 8)
        words = tl.join(bits & 15, bits >> 4) * 0x00204081
    else:
        pair = block + (AT + first // (SPAN * 8 // BITS) * SPAN + first % SPAN) // 2
        shift = first // SPAN % (8 // BITS) * BITS
        words = tl.join(_word(pair) >> shift, _word(pair + 2) >> shift)
    if BITS < 8:
        words &= ((1 << BITS) - 1) * 0x01010101
    return words


@jit()
def _six_bits(block: tl.tensor, group: tl.tensor, MINIMUM: tl.constexpr) -> tl.tensor:
    own = _byte(block, 4 + 4 * MINIMUM + group % 4)
    rest = (_byte(block, 12 + group % 4) >> (4 * MINIMUM)) & 15
    return tl.where(group < 4, own & 63, rest | (own >> 6 << 4))


@jit()
def _levels(block: tl.tensor, first: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    if TYPE == "Q8_0":
        words = _plane(block, first, 2, 8, 32) ^ -0x7F7F7F80  # signed bytes, moved up by 128
    elif TYPE == "Q4_0":
        words = _plane(block, first, 2, 4, 16)
    elif TYPE == "Q4_1":
        words = _plane(block, first, 4, 4, 16)
    elif TYPE == "Q5_0":
        words = _plane(block, first, 6, 4, 16) | (_plane(block, first, 2, 1, 1) << 4)
    elif TYPE == "Q5_1":
        words = _plane(block, first, 8, 4, 16) | (_plane(block, first, 4, 1, 1) << 4)
    elif TYPE == "Q2_K":
        words = _plane(block, first, 16, 2, 32)
    elif TYPE == "Q3_K":
        words = _plane(block, first, 32, 2, 32) | (_plane(block, first, 0, 1, 32) << 2)
    elif TYPE == "Q4_K":
        words = _plane(block, first, 16, 4, 32)
    elif TYPE == "Q5_K":
        words = _plane(block, first, 48, 4, 32) | (_plane(block, first, 16, 1, 32) << 4)
    else:
        words = _plane(block, first, 0, 4, 64) | (_plane(block, first, 128, 2, 32) << 4)
    return words


@jit()
def _line(block: tl.tensor, first: tl.tensor, TYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The slope and intercept that turn the levels from `first` on into values. Both are exact."""
    group = first // 16
    if TYPE == "Q2_K":
        both = _byte(block, group)
        slope, intercept = _half(block, 80) * (both & 15), -_half(block, 82) * (both >> 4)
    elif TYPE == "Q3_K":
        low = (_byte(block, 96 + group % 8) >> (group // 8 * 4)) & 15
        high = (_byte(block, 104 + group % 4) >> (group // 4 * 2)) & 3
        slope = _half(block, 108) * ((low | (high << 4)) - 32)
        intercept = slope * -4
    elif TYPE == "Q4_K" or TYPE == "Q5_K":
        slope = _half(block, 0) * _six_bits(block, first // 32, 0)
        intercept = -_half(block, 2) * _six_bits(block, first // 32, 1)
    elif TYPE == "Q6_K":
        slope = _half(block, 208) * ((_byte(block, 192 + group) ^ 128) - 128)
        intercept = slope * -32
    elif TYPE == "Q4_1" or TYPE == "Q5_1":
        slope, intercept = _half(block, 0), _half(block, 2)
    else:
        slope = _half(block, 0)
        intercept = slope * (-128 if TYPE == "Q8_0" else -16 if TYPE == "Q5_0" else -8)
    return slope, intercept


@jit()
def load_eights(
    row: tl.tensor, column: tl.tensor, TYPE: tl.constexpr, VALUES: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """In fp32, the eight values from each `column` on, for the caller to reshape. `row` points at a row's start.

    Joining keeps all eight in one thread, which so reads their scales once and stores them in one piece.
    """
    if VALUES == 1:
        values = decode(tl.load(tl.expand_dims(row + column, -1) + tl.arange(0, 8))).to(tl.float32)
    else:
        block, first = row + column // VALUES * (SIZE // 2), column % VALUES
        words = _levels(block, first, TYPE)
        slope, intercept = _line(block, first, TYPE)
        slope, intercept = tl.join(slope, slope), tl.join(intercept, intercept)
        even = tl.join((words & 255) * slope + intercept, ((words >> 16) & 255) * slope + intercept)
        odd = tl.join(((words >> 8) & 255) * slope + intercept, ((words >> 24) & 255) * slope + intercept)
        values = tl.join(even, odd)
    return values
