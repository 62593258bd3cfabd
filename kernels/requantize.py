"""An nvfp4 or mxfp8 weight to rotated int8, with a scale for each row, for the product on 8-bit tensor cores."""

from __future__ import annotations

from .backend import Refusal, jit, launch, tl
from .formats import Quantized, Weight
from .kitchen_layouts import Layout, load_eights, operands, packed_refusal, unpacked
from .operation import Operation, chunk_of
from .quantize import output_refusal, quantize, store_quantized


def reference(weight: Weight, layout: Layout, out: Quantized) -> None:
    """`out` is a batch of one."""
    quantize.reference(unpacked(weight, layout)[None], out)


def refusal(weight: Weight, layout: Layout, out: Quantized) -> Refusal | None:
    return packed_refusal(weight, layout) or output_refusal(out)


@jit()
def _requantize(
    stored: tl.tensor, scale: tl.tensor, block_scale: tl.tensor, codebook: tl.tensor,
    out: tl.tensor, out_scale: tl.tensor,
    NAME: tl.constexpr, BITS: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    chunks = ()
    for index in tl.static_range(WIDTH // CHUNK):
        columns = index * CHUNK + 8 * tl.arange(0, CHUNK // 8)
        eights = load_eights(stored, scale, block_scale, codebook, row, columns, WIDTH, NAME, BITS, BLOCK)
        chunks += (tl.reshape(eights, (CHUNK,)),)  # type: ignore[assignment]
    store_quantized(chunks, out + row * WIDTH, out_scale + row, CHUNK, True)


def native(weight: Weight, layout: Layout, out: Quantized) -> None:
    _, rows, width = out.data.shape
    chunk = chunk_of(width, 1024 if width <= 4096 else 2048)
    launch(
        _requantize, (rows,), *operands(weight, layout), out.data, out.scale, *layout[:3], width, chunk,
        num_warps=chunk // 256,
    )  # fmt: skip


requantize = Operation("weight_upcast", reference, refusal, native)
