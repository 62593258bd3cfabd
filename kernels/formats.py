"""Weights and activations as the matrix products see them, in 16 or 8 bits."""

from __future__ import annotations

import functools
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from .backend import PTX, jit, tl

FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
ROTATION_GROUP = 256
RANK_STEP = 16  # the least that tensor cores multiply over


class Format(Enum):
    """An 8-bit format that tensor cores multiply."""

    FP8 = "fp8"
    INT8 = "int8"
    ROTATED_INT8 = "int8 convrot"  # each group of 256 columns is Hadamard-rotated first, which spreads outliers

    @property
    def dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self is Format.FP8 else torch.int8

    @property
    def largest(self) -> float:
        return 448.0 if self is Format.FP8 else 127.0


class Quantized(NamedTuple):
    """Activations in 8 bits, with a scale for each token."""

    data: Tensor  # [B, S, D]
    scale: Tensor  # [B, S], fp32
    format: Format

    def rows(self, span: slice) -> Quantized:
        return Quantized(self.data[:, span], self.scale[:, span], self.format)

    def widened(self) -> Tensor:
        """In fp32, and still rotated if it was."""
        return self.data.float() * self.scale[..., None]


class LowRank(NamedTuple):
    """LoRAs, joined along the rank and padded with zeros to a multiple of `RANK_STEP`."""

    down: Tensor  # A, [R, K]; rotated if the layer's input is
    up: Tensor  # B, [N, R]
    scale: Tensor  # [R], fp32: strength and alpha, kept apart so that a new strength changes nothing else
    projected: Tensor | None = None  # `project_down`'s result for this call, which the matrix products need

    @property
    def rank(self) -> int:
        return len(self.down)

    def product(self) -> Tensor:
        """What it adds to the weight, in fp32."""
        return (self.up.float() * self.scale) @ self.down.float()


class Weight(NamedTuple):
    """A linear layer's operands on the card."""

    data: Tensor  # [N, K]
    bias: Tensor | None = None
    scale: Tensor | None = None  # fp32: one value, or one for each output row
    lora: LowRank | None = None
    block_scale: Tensor | None = None  # of a weight that is still packed, in one of `kitchen_layouts`
    codebook: Tensor | None = None  # likewise

    def widened(self) -> Tensor:
        """In fp32, without the LoRA, and still rotated if it was."""
        return self.data.float() if self.scale is None else self.data.float() * self.scale.reshape(-1, 1)


@functools.cache
def hadamard(size: int, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """Its entries are a power of two and its negative, so 16 bits hold them exactly."""
    four = 0.5 - torch.eye(4, device=device, dtype=dtype).flip(1)
    return four if size == 4 else torch.kron(hadamard(size // 4, device, dtype), four)


def rotate(x: Tensor, group: int = ROTATION_GROUP) -> Tensor:
    """The rotation of int8 convrot files, in fp32. It is its own inverse. `group` is a power of four."""
    return (torch.unflatten(x.float(), -1, (-1, group)) @ hadamard(group, x.device)).flatten(-2)


def as_bits(stored: Tensor | None) -> Tensor | None:
    """Hands fp8 to `decode` as integers: Triton has no fp8 type below sm_89. e4m3 goes signed, e5m2 unsigned."""
    if stored is None or stored.dtype not in FP8_TYPES:
        return stored
    return stored.view(torch.int8 if stored.dtype == torch.float8_e4m3fn else torch.uint8)


@jit()
def decode(stored: tl.tensor) -> tl.tensor:
    """Undoes `as_bits`, exactly. Other types pass through."""
    if stored.dtype == tl.int8:
        # In fp16's bit positions the value is 2**8 too small. The mask clears the copy of the sign bit.
        bits = (stored.to(tl.int16) << 7) & -0x4001
        bits = tl.where((stored & 0x7F) == 0x7F, 0x7E00, bits)  # e4m3's two NaN codes would read as 480 and -480
        stored = bits.to(tl.int16).to(tl.float16, bitcast=True) * 256
    elif stored.dtype == tl.uint8:
        stored = (stored.to(tl.uint16) << 8).to(tl.uint16).to(tl.float16, bitcast=True)
    return stored


@jit()
def unprefetched(tile: tl.tensor) -> tl.tensor:
    """An 8-bit operand of `tl.dot`, unchanged and at no cost, but out of sight of Triton's prefetch pass.

    From Triton 3.8 on, that pass carries such operands round the loop a byte to a register, and spills. It follows an
    operand only through steps that have one input, so this one has two.
    """
    if PTX:
        tile = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [tile, tile], tile.dtype, True, 4)
    return tile


@jit()
def decode_as(stored: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`decode`, then a cast. The usual case works on two values at once, since it bounds the text stream's speed."""
    if PTX and stored.dtype == tl.int8 and dtype == tl.bfloat16:
        # Sign-extend each byte, move it to bf16's bit positions, and multiply by 2**120.
        # The NaN codes then read as 480, the only value that overflows when multiplied by 1.125 * 2**119.
        # Adding zero times that product turns them into NaN, and leaves all else as it is, a zero's sign included.
        code: tl.constexpr = """{
            .reg .b32 low, high, a, b, factor, brink, zero, plus_zero;
            mov.b32 factor, 0x7B807B80;           mov.b32 zero, 0x80008000;
            mov.b32 brink, 0x7B107B10;            mov.b32 plus_zero, 0;
            prmt.b32 low, $2, 0, 0x9180;          prmt.b32 high, $2, 0, 0xB3A2;
            shl.b32 low, low, 4;                  shl.b32 high, high, 4;
            and.b32 low, low, 0x87F087F0;         and.b32 high, high, 0x87F087F0;
            fma.rn.bf16x2 low, low, factor, zero; fma.rn.bf16x2 high, high, factor, zero;
            fma.rn.bf16x2 a, low, brink, zero;    fma.rn.bf16x2 b, high, brink, zero;
            fma.rn.bf16x2 $0, a, plus_zero, low;  fma.rn.bf16x2 $1, b, plus_zero, high;
        }"""
        values = tl.inline_asm_elementwise(code, "=r,=r,r", [stored], tl.bfloat16, True, 4)
    else:
        values = decode(stored).to(dtype)
    return values
