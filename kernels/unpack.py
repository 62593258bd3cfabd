"""A GGUF weight to 16 bits, for products that keep 16-bit activations."""

from __future__ import annotations

from torch import Tensor

from .backend import Refusal, jit, launch, tl
from .formats import Weight
from .gguf_types import Packing, load_eights, packed_refusal, unpacked
from .operation import Operation, half_refusal

ROWS, COLUMNS = 16, 256


def reference(weight: Weight, packing: Packing, out: Tensor) -> None:
    out.copy_(unpacked(weight.data, packing))


def refusal(weight: Weight, packing: Packing, out: Tensor) -> Refusal | None:
    if refused := half_refusal(out) or packed_refusal(weight.data, packing):
        return refused
    if len(out) % ROWS or not out.is_contiguous():
        return Refusal(f"the weight is not a contiguous multiple of {ROWS} rows")
    return None


@jit()
def _unpack(
    stored: tl.tensor, stored_row: tl.tensor, out: tl.tensor, width: tl.tensor,
    TYPE: tl.constexpr, VALUES: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    left = tl.program_id(0) * COLUMNS
    eights = left + 8 * tl.arange(0, COLUMNS // 8)[None, :]
    values = tl.reshape(load_eights(stored + row * stored_row, eights, TYPE, VALUES, SIZE), (ROWS, COLUMNS))
    tl.store(out + row * width + left + tl.arange(0, COLUMNS)[None, :], values.to(out.dtype.element_ty))


def native(weight: Weight, packing: Packing, out: Tensor) -> None:
    (rows, width), stored = out.shape, weight.data.view(packing.dtype)
    launch(_unpack, (width // COLUMNS, rows // ROWS), stored, stored.stride(0), out, width, *packing[:3], ROWS, COLUMNS)


unpack = Operation("gguf_unpack", reference, refusal, native)
