"""What is wrong with a kernel's binary for one card."""

import re
from typing import Any, NamedTuple

from ...kernels.cards import Card
from .compiler import compiling_for
from .sass import Code, disassemble, spills
from .variants import HALF, Variant

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99, 121: 99}
MMA = {HALF: r"HMMA\.16816\.F32", "int8": r"IMMA\.16832\.S8\.S8", "fp8": r"QMMA\.16832\.F32\.E4M3\.E4M3"}
# Triton takes the older instruction for tiles too small for the newer, and in int8 until it has learnt the newer.
TCGEN05 = {HALF: "UTCHMMA", "int8": f"UTCIMMA|{MMA['int8']}", "fp8": "UTCQMMA"}
INSTRUCTIONS = {
    90: {HALF: r"HGMMA\..*\.F32", "int8": r"IGMMA\..*\.S8\.S8", "fp8": r"QGMMA\..*\.F32\.E4M3\.E4M3"},
    100: TCGEN05,
    103: TCGEN05,
    120: MMA | {"fp8": r"QMMA\.SF\."},  # without scale factors it runs at half the rate
}


class Review(NamedTuple):
    kernel: str
    loop: int  # instructions in the inner loop
    faults: list[str]


def card_of(architecture: int) -> Card:
    return Card(divmod(architecture, 10), 80)


def build(variant: Variant, gpu: Card) -> Any:
    with compiling_for(gpu) as built:
        variant.launch()
    return built[0]


def review(variant: Variant, gpu: Card) -> Review:
    binary = build(variant, gpu)
    loop, faults = read(disassemble(binary.asm["cubin"]), variant.products, gpu.architecture)
    if binary.metadata.shared > SHARED_KIB[gpu.architecture] * 1024:
        faults.append(f"it needs {binary.metadata.shared // 1024} KiB of shared memory")
    return Review(binary.name, loop, faults)


def read(code: Code, products: tuple[str, ...], architecture: int) -> tuple[int, list[str]]:
    """The length of the inner loop, and the faults."""
    intended = INSTRUCTIONS.get(architecture, MMA)
    found = [{name for name in code.products if re.match(intended[type], name)} for type in products]
    faults = [f"it has no {intended[type]}" for type, names in zip(products, found, strict=True) if not names]
    faults += [f"it multiplies with {name}" for name in sorted(code.products.difference(*found))]
    loop = code.inner_loop(min(found[0], default=None) if found else None)
    if count := spills(loop):
        faults.append(f"{count} of its inner loop's {len(loop)} instructions are spills")
    return len(loop), faults
