"""A GGUF or fp8 weight to rotated int8, with a scale for each row, for the product on 8-bit tensor cores.

One program holds a whole row and finds its scale, so nothing has to be kept between calls.
"""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from .backend import Refusal, device_refusal, jit, launch, tl
from .formats import Quantized, as_bits
from .gguf_types import Packing, load_eights, packed_refusal, unpacked
from .operation import Operation, chunk_of
from .quantize import output_refusal, quantize, store_quantized


def reference(stored: Tensor, packing: Packing, out: Quantized, scale: Tensor | None = None) -> None:
    """`out` is a batch of one. `scale` is the stored weight's: one value, or one for each row."""
    values = unpacked(stored, packing)
    quantize.reference((values if scale is None else values * scale.reshape(-1, 1))[None], out)


def refusal(stored: Tensor, packing: Packing, out: Quantized, scale: Tensor | None = None) -> Refusal | None:
    return device_refusal(stored.device) or packed_refusal(stored, packing) or output_refusal(out)


@jit()
def _unpack_rotated(
    stored: tl.tensor, stored_row: tl.tensor, scale: tl.tensor,
    out: tl.tensor, out_row: tl.tensor, out_scale: tl.tensor, ROW_SCALES: tl.constexpr,
    TYPE: tl.constexpr, VALUES: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    stored += row * stored_row
    chunks = ()
    for index in tl.static_range(WIDTH // CHUNK):
        eights = load_eights(stored, index * CHUNK + 8 * tl.arange(0, CHUNK // 8), TYPE, VALUES, SIZE)
        if scale is not None:
            eights *= tl.load(scale + row * ROW_SCALES)
        chunks += (tl.reshape(eights, (CHUNK,)),)  # type: ignore[assignment]
    store_quantized(chunks, out + row * out_row, out_scale + row, CHUNK, True)


def native(stored: Tensor, packing: Packing, out: Quantized, scale: Tensor | None = None) -> None:
    (_, rows, width), stored = out.data.shape, stored.view(packing.dtype)
    chunk = chunk_of(width, 1024 if width <= 4096 else 2048)
    launch(
        _unpack_rotated, (rows,), as_bits(stored), stored.stride(0), scale, out.data, out.data.stride(1), out.scale,
        int(scale is not None and scale.numel() > 1), *packing[:3], width, chunk, num_warps=chunk // 256,
    )  # fmt: skip


unpack_rotated = Operation("gguf_unpack", reference, refusal, native)
unpack_fp8 = replace(unpack_rotated, feature="weight_upcast")
