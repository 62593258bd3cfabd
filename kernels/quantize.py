"""Activations to 8 bits, with a scale for each token, so that no value saturates."""

from __future__ import annotations

from torch import Tensor

from .backend import Refusal, card, jit, launch, tl
from .formats import ROTATION_GROUP, Format, Quantized, rotate
from .operation import Operation, chunk_of, half_refusal, rows_refusal

SCALE_FLOOR = 1e-20  # real text rows can be all zero
WIDEST = 16384  # a row is held in registers


def reference(x: Tensor, out: Quantized) -> None:
    values = rotate(x) if out.format is Format.ROTATED_INT8 else x.float()
    scale = (values.abs().amax(-1) / out.format.largest).clamp_min(SCALE_FLOOR)
    values = (values / scale[..., None]).clamp(-out.format.largest, out.format.largest)
    out.data.copy_(values if out.format is Format.FP8 else values.round())
    out.scale.copy_(scale)


def output_refusal(out: Quantized) -> Refusal | None:
    width = out.data.shape[-1]
    if width % ROTATION_GROUP or width > WIDEST:
        return Refusal(f"rows of {width} values are not a multiple of {ROTATION_GROUP} up to {WIDEST}")
    if out.format is Format.FP8 and not card(out.data.device).fp8:
        return Refusal("fp8 needs sm_89 (RTX 40 series) or newer")
    return rows_refusal(out.data, out.scale)


def refusal(x: Tensor, out: Quantized) -> Refusal | None:
    return half_refusal(x) or rows_refusal(x) or output_refusal(out)


@jit()
def _rotate_reversed(x: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """The rotation, with each group of 256 coming out back to front.

    The matrix is the fourth Kronecker power of one that maps x[i] to sum(x) - 2 * x[3 - i].
    """
    for digit in tl.static_range(4):
        x = tl.reshape(x, (CHUNK // (4 << 2 * digit), 4, 1 << 2 * digit))
        x = tl.sum(x, 1, keep_dims=True) * 0.5 - x
    return tl.reshape(x, (CHUNK,))


@jit()
def store_quantized(
    chunks: tl.tuple, out: tl.tensor, out_scale: tl.tensor, CHUNK: tl.constexpr, ROTATE: tl.constexpr
) -> None:
    """Stores one row, given as a tuple of fp32 chunks, and its scale."""
    values = ()
    largest = tl.zeros((CHUNK,), tl.float32)
    for index in tl.static_range(len(chunks)):
        chunk = _rotate_reversed(chunks[index], CHUNK) if ROTATE else chunks[index]
        largest = tl.maximum(largest, tl.abs(chunk), propagate_nan=tl.PropagateNan.ALL)
        values += (chunk,)  # type: ignore[assignment]
    largest = tl.where(largest == largest, largest, float("inf"))  # int8 has no NaN, so the scale has to show it
    scale = tl.maximum(tl.max(largest) / (127.0 if out.dtype.element_ty == tl.int8 else 448.0), 1e-20)
    tl.store(out_scale, scale)
    for index in tl.static_range(len(chunks)):
        scaled = values[index] * (1.0 / scale)
        if out.dtype.element_ty == tl.int8:
            scaled = (scaled + 12582912.0).to(tl.int32, bitcast=True)  # adding 1.5 * 2**23 rounds to an integer
        # Runs of eight are what one thread holds: reverse those in registers, and their order by address.
        runs = tl.reshape(scaled, (CHUNK // 8, 8))
        run = tl.arange(0, CHUNK // 8)
        if ROTATE:
            runs = tl.flip(runs, 1)
            run ^= 31
        tl.store(out + index * CHUNK + run[:, None] * 8 + tl.arange(0, 8)[None, :], runs.to(out.dtype.element_ty))


@jit("out_scale", "scale_batch")
def _quantize(
    x: tl.tensor, x_batch: tl.tensor, x_row: tl.tensor,
    out: tl.tensor, out_batch: tl.tensor, out_row: tl.tensor, out_scale: tl.tensor, scale_batch: tl.tensor,
    WIDTH: tl.constexpr, CHUNK: tl.constexpr, ROTATE: tl.constexpr,
) -> None:  # fmt: skip
    row, batch = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    x += batch * x_batch + row * x_row + tl.arange(0, CHUNK)
    chunks = ()
    for index in tl.static_range(WIDTH // CHUNK):
        chunks += (tl.load(x + index * CHUNK).to(tl.float32),)  # type: ignore[assignment]
    out += batch * out_batch + row * out_row
    store_quantized(chunks, out, out_scale + batch * scale_batch + row, CHUNK, ROTATE)


def native(x: Tensor, out: Quantized) -> None:
    batch, rows, width = x.shape
    chunk = chunk_of(width, 1024 if width <= 4096 else 2048)
    launch(
        _quantize, (rows, batch), x, *x.stride()[:2], out.data, *out.data.stride()[:2], out.scale, out.scale.stride(0),
        width, chunk, out.format is Format.ROTATED_INT8, num_warps=chunk // 256,
    )  # fmt: skip


quantize = Operation("quantize", reference, refusal, native)
