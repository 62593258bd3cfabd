"""LayerNorm, then `* (1 + scale) + shift`; optionally the gated residual before it and quantising after it."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from . import quantize, residual_gate
from .backend import Refusal, jit, launch, tl
from .formats import Format, Quantized
from .operation import Operation, chunk_of, half_refusal, rows_refusal
from .quantize import store_quantized
from .residual_gate import Gated, add_gated

WIDEST = 8192  # a row is held in registers


def reference(
    x: Tensor, scale: Tensor, shift: Tensor | None, eps: float, out: Tensor | Quantized, branch: Gated | None = None
) -> None:
    """`x` is [B, S, D], and takes `branch` in place. `scale`, `shift` and the gate are [B or 1, 1, D]."""
    if branch is not None:
        residual_gate.reference(x, branch, x)
    if shift is None:  # Qwen-Image 2.1, which ComfyUI rounds once
        modulated = layer_norm(x.float(), x.shape[-1:], eps=eps) * (1 + scale.float())
    else:
        modulated = torch.addcmul(shift, layer_norm(x, x.shape[-1:], eps=eps), 1 + scale)
    if isinstance(out, Quantized):
        quantize.reference(modulated, out)
    else:
        out.copy_(modulated)


def refusal(
    x: Tensor, scale: Tensor, shift: Tensor | None, eps: float, out: Tensor | Quantized, branch: Gated | None = None
) -> Refusal | None:
    update, gate = branch[:2] if branch else (None, None)
    if refused := half_refusal(x, scale, shift, update, gate) or rows_refusal(x, scale, shift, update, gate):
        return refused
    width = x.shape[-1]
    if width % 128 or width > WIDEST:
        return Refusal(f"rows of {width} values are not a multiple of 128 up to {WIDEST}")
    if any(row is not None and row.shape[1:] != (1, width) for row in (scale, shift, gate)):
        return Refusal("the modulation differs from token to token")
    return quantize.output_refusal(out) if isinstance(out, Quantized) else half_refusal(x, out) or rows_refusal(out)


@jit()
def quarters(x: tl.tensor) -> tl.tuple:
    """Splits [..., 2, 2] into its four elements, in memory order."""
    even, odd = tl.split(x)
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@jit()
def _merge(
    mean_a: tl.tensor, m2_a: tl.tensor, count: tl.tensor, mean_b: tl.tensor, m2_b: tl.tensor, _: tl.tensor
) -> tl.tuple:
    delta = mean_a - mean_b
    return 0.5 * mean_a + 0.5 * mean_b, (m2_a + m2_b) + delta * delta * count * 0.5, count + count


@jit()
def _moments(chunks: tl.tuple, CHUNK: tl.constexpr) -> tl.tuple:
    """Mean and summed squared deviation, added up in the order of PyTorch's CUDA LayerNorm, to get its bits.

    There 128 threads run Welford's update over four values at a time. Lanes then merge at distances 16 down to 1,
    and warps at 2 and 1. Every reduction here is over two elements, so Triton's own order plays no part.
    """
    THREADS: tl.constexpr = CHUNK // 4
    mean = tl.zeros((THREADS,), tl.float32)
    m2 = tl.zeros((THREADS,), tl.float32)
    for index in tl.static_range(len(chunks)):
        values = quarters(tl.reshape(chunks[index].to(tl.float32), (THREADS, 2, 2)))
        for step in tl.static_range(4):
            delta = values[step] - mean
            mean = tl.fma(delta, tl.full((THREADS,), 1.0 / (4 * index + step + 1), tl.float32), mean)
            m2 = tl.fma(delta, values[step] - mean, m2)
    count = tl.full((THREADS,), 4 * len(chunks), tl.float32)
    for level in tl.static_range(5):
        mean = tl.reshape(mean, (THREADS // 32, 2, 16 >> level))
        m2, count = tl.reshape(m2, mean.shape), tl.reshape(count, mean.shape)
        mean, m2, count = tl.reduce((mean, m2, count), 1, _merge)
    for level in tl.static_range(THREADS // 64):
        mean = tl.reshape(mean, (2, THREADS // 64 >> level))
        m2, count = tl.reshape(m2, mean.shape), tl.reshape(count, mean.shape)
        mean, m2, count = tl.reduce((mean, m2, count), 0, _merge)
    return tl.sum(mean), tl.sum(m2)


@jit()
def _plain_moments(chunks: tl.tuple, CHUNK: tl.constexpr) -> tl.tuple:
    """The same in any order, which allows a few long chunks. Those compile ten times as fast."""
    total = tl.zeros((CHUNK,), tl.float32)
    for index in tl.static_range(len(chunks)):
        total += chunks[index].to(tl.float32)
    mean = tl.sum(total) / (CHUNK * len(chunks))
    squares = tl.zeros((CHUNK,), tl.float32)
    for index in tl.static_range(len(chunks)):
        deviation = chunks[index].to(tl.float32) - mean
        squares += deviation * deviation
    return mean, tl.sum(squares)


@jit("out_scale", "out_scale_batch", "round_product")
def _norm_modulate(
    x: tl.tensor, x_batch: tl.tensor, x_row: tl.tensor,
    update: tl.tensor, update_batch: tl.tensor, update_row: tl.tensor,
    out: tl.tensor, out_batch: tl.tensor, out_row: tl.tensor, out_scale: tl.tensor, out_scale_batch: tl.tensor,
    gate: tl.tensor, gate_batch: tl.tensor, scale: tl.tensor, scale_batch: tl.tensor,
    shift: tl.tensor, shift_batch: tl.tensor, eps: tl.tensor, round_product: tl.tensor,
    WIDTH: tl.constexpr, CHUNK: tl.constexpr, ROTATE: tl.constexpr,
) -> None:  # fmt: skip
    row, batch = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    half: tl.constexpr = x.dtype.element_ty
    x += batch * x_batch + row * x_row
    out += batch * out_batch + row * out_row

    # All loads come before the first store, so that they are in flight together.
    inputs = ()
    for index in tl.static_range(WIDTH // CHUNK):
        column = index * CHUNK + tl.arange(0, CHUNK)
        value = tl.load(x + column)
        if update is not None:
            branch = tl.load(update + batch * update_batch + row * update_row + column)
            value = add_gated(value, branch, tl.load(gate + batch * gate_batch + column), round_product)
        inputs += (value,)  # type: ignore[assignment]
    if shift is None:  # Qwen-Image 2.1, whose stock kernel has an order of its own
        mean, m2 = _plain_moments(inputs, CHUNK)
    else:
        mean, m2 = _moments(inputs, CHUNK)
    inverse_deviation = tl.rsqrt(tl.div_rn(m2, WIDTH * 1.0) + eps)

    outputs = ()
    for index in tl.static_range(WIDTH // CHUNK):
        column = index * CHUNK + tl.arange(0, CHUNK)
        normed = (inputs[index].to(tl.float32) - mean) * inverse_deviation
        factor = 1.0 + tl.load(scale + batch * scale_batch + column).to(tl.float32)
        if shift is None:
            modulated = normed * factor
        else:  # rounded where eager stores a tensor
            offset = tl.load(shift + batch * shift_batch + column).to(tl.float32)
            modulated = tl.fma(normed.to(half).to(tl.float32), factor.to(half).to(tl.float32), offset)
        outputs += (modulated,)

    for index in tl.static_range(WIDTH // CHUNK):
        column = index * CHUNK + tl.arange(0, CHUNK)
        if update is not None:
            tl.store(x + column, inputs[index])
        if out_scale is None:
            tl.store(out + column, outputs[index].to(half))
    if out_scale is not None:
        store_quantized(outputs, out, out_scale + batch * out_scale_batch + row, CHUNK, ROTATE)


def _by_row(tensor: Tensor | None) -> tuple[Tensor | None, int, int]:
    return (None, 0, 0) if tensor is None else (tensor, tensor.stride(0), tensor.stride(1))


def _by_batch(tensor: Tensor | None) -> tuple[Tensor | None, int]:
    return tensor, 0 if tensor is None or tensor.shape[0] == 1 else tensor.stride(0)


def native(
    x: Tensor, scale: Tensor, shift: Tensor | None, eps: float, out: Tensor | Quantized, branch: Gated | None = None
) -> None:
    batch, rows, width = x.shape
    update, gate, round_product = branch or (None, None, False)
    data, out_scale, out_format = out if isinstance(out, Quantized) else (out, None, None)
    chunk = chunk_of(width, 2048 if shift is None else 512)
    launch(
        _norm_modulate, (rows, batch), *_by_row(x), *_by_row(update), *_by_row(data), *_by_batch(out_scale),
        *_by_batch(gate), *_by_batch(scale), *_by_batch(shift), eps, int(round_product),
        width, chunk, out_format is Format.ROTATED_INT8, num_warps=max(chunk // 256, 1), enable_fp_fusion=False,
    )  # fmt: skip


norm_modulate = Operation("norm_modulate", reference, refusal, native)
