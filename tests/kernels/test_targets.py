"""Each kernel's heaviest variant, as a binary for the cards that most users have. `./run binaries` covers the rest."""

import pytest

from qwen_fast.kernels import backend
from qwen_fast.tools.binaries import review
from qwen_fast.tools.binaries.compiler import launched_kernels
from qwen_fast.tools.binaries.sass import Code
from qwen_fast.tools.binaries.variants import variants

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(backend.INTERPRETED, reason="the interpreter compiles nothing")


def heaviest(gpu, rows=64):
    return [variant for variant in variants(gpu, rows) if variant.heaviest]


@pytest.mark.parametrize("architecture", [86, 89, 90, 120])
def test_no_inner_loop_spills_and_each_product_is_the_intended_one(architecture):
    gpu = review.card_of(architecture)
    reviews = {variant.name: review.review(variant, gpu) for variant in heaviest(gpu)}
    assert {name: found.faults for name, found in reviews.items() if found.faults} == {}
    without_variant = launched_kernels() - {found.kernel for found in reviews.values()}
    assert without_variant == (set() if gpu.hopper else {"_attention"})


@pytest.mark.parametrize("architecture", [86, 90])
def test_a_new_length_needs_no_rebuild(architecture):
    gpu = review.card_of(architecture)
    built = {tuple(review.build(variant, gpu).hash for variant in heaviest(gpu, rows)) for rows in (64, 1, 6, 77, 6889)}
    assert len(built) == 1


SUM, SLOW_SUM = "IMMA.16832.S8.S8.SAT R4, R8.ROW, R12.COL, R4", "HMMA.16816.F32 R4, R8, R12, R4"


@pytest.mark.parametrize(
    ("body", "after", "faults"),
    [
        ([SUM, "NOP"], "STL [R1], R4", []),
        ([SUM, "@P1 LDL.64 R8, [R1]"], "NOP", ["1 of its inner loop's 3 instructions are spills"]),
        ([SUM, SLOW_SUM], "NOP", ["it multiplies with HMMA.16816.F32"]),
        (["NOP", "NOP"], "NOP", [f"it has no {review.MMA['int8']}"]),
    ],
)
def test_faults_are_told_from_harmless_code(body, after, faults):
    lines = [".L_x_0:", "NOP", ".L_x_1:", *body, "@P0 BRA `(.L_x_1)", after, "BRA.U !UP0, `(.L_x_0)", "EXIT"]
    code = Code.parse("\n".join(line if line.endswith(":") else f"   /*0a10*/   {line} ;" for line in lines))
    assert review.read(code, ("int8",), 86)[1] == faults
