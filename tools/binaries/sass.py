"""Reads a compiled kernel's machine code."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

TARGET = re.compile(r"\.L_x_\d+")
LINE = re.compile(rf"^(?:({TARGET.pattern}):|\s+/\*[0-9a-f]{{4,}}\*/\s+(?:@!?\w+\s+)?([\w.]+)(.*))", re.MULTILINE)
TENSOR_CORE = re.compile(r"(UTC)?[HIQO]G?MMA\b")
SPILL = re.compile(r"(LDL|STL)\b")


class Code(NamedTuple):
    opcodes: list[str]
    loops: list[range]  # of positions in `opcodes`

    @classmethod
    def parse(cls, listing: str) -> "Code":
        """A loop is whatever a branch jumps back over."""
        opcodes: list[str] = []
        labels, loops = {}, []
        for label, opcode, operands in LINE.findall(listing):
            if label:
                labels[label] = len(opcodes)
                continue
            opcodes.append(opcode)
            target = TARGET.search(operands) if opcode.startswith("BRA") else None
            if target and target[0] in labels:
                loops.append(range(labels[target[0]], len(opcodes)))
        return cls(opcodes, loops)

    @property
    def products(self) -> set[str]:
        return set(filter(TENSOR_CORE.match, self.opcodes))

    def inner_loop(self, product: str | None) -> list[str]:
        """The innermost loops that hold that instruction. A kernel that has none is itself the loop over rows."""
        holding = [loop for loop in self.loops if product in self.opcodes[loop.start : loop.stop]]
        innermost = [loop for loop in holding if not any(_is_within(other, loop) for other in holding)]
        return [self.opcodes[position] for loop in innermost for position in loop] or self.opcodes


def _is_within(inner: range, outer: range) -> bool:
    return inner != outer and inner[0] in outer and inner[-1] in outer


def spills(opcodes: list[str]) -> int:
    return sum(1 for opcode in opcodes if SPILL.match(opcode))


def disassemble(cubin: bytes) -> Code:
    """With the disassembler that comes with Triton."""
    from triton import knobs

    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "kernel.cubin")
        file.write_bytes(cubin)
        command = [knobs.nvidia.nvdisasm.path, "--print-code", "--no-dataflow", str(file)]
        return Code.parse(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
