"""What each class of card uses. Only Hopper's row is timed; docs/cards.md gives the grounds for the others."""

from __future__ import annotations

from typing import Literal, NamedTuple


class Tile(NamedTuple):
    """How the 8-bit product is cut up."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    tma: bool = False  # the tensor memory accelerator moves the tiles
    resident: bool = False  # one program stays on each processor, and takes tile after tile

    def __str__(self) -> str:
        traits = ", TMA" * self.tma + ", resident" * self.resident
        return f"{self.rows}x{self.columns}x{self.depth}, {self.warps} warps, {self.stages} stages{traits}"


class CardClass(NamedTuple):
    name: str
    product: Literal["fp8", "int8"]  # what mode 8bit multiplies in
    fp8_dot: Literal["plain", "scaled"] | None  # the form of Triton's fp8 product that runs at the card's full rate
    tiles: tuple[Tile, ...]  # the first serves, unless tuning finds another to be faster in int8
    fused_gelu: bool  # whether cuBLASLt's product with GELU beats the two apart
    attention: Literal["cudnn", "comfyui", "int8"]  # the last two keep ComfyUI's back end in 16 bits; int8 is faster


# Consumer cards have 99 KiB of shared memory.
SMALL = (Tile(128, 128, 64, 4, 4), Tile(128, 256, 64, 8, 4), Tile(256, 128, 64, 8, 4), Tile(128, 128, 128, 8, 3))
# In int8 Triton waits for each step's product before it starts the next. Two programs on a processor, for which the
# square tiles leave room, can fill each other's gaps.
HOPPER = (
    Tile(128, 256, 128, 8, 3, tma=True, resident=True),
    Tile(128, 128, 128, 4, 3, tma=True),
    Tile(128, 128, 128, 8, 3, tma=True),
    Tile(128, 256, 128, 8, 4, tma=True),
)
BLACKWELL = (Tile(128, 256, 128, 8, 4, tma=True),)  # resident, it would need 336 KiB

# fmt: off
CLASSES = {
    (8, 0):  CardClass("A100",      "int8", None,     SMALL,     fused_gelu=False, attention="comfyui"),
    (8, 6):  CardClass("RTX 30",    "int8", None,     SMALL,     fused_gelu=False, attention="int8"),
    (8, 9):  CardClass("RTX 40",    "int8", "plain",  SMALL,     fused_gelu=False, attention="int8"),
    (9, 0):  CardClass("Hopper",    "fp8",  "plain",  HOPPER,    fused_gelu=True,  attention="cudnn"),
    (10, 0): CardClass("B200",      "fp8",  "plain",  BLACKWELL, fused_gelu=True,  attention="cudnn"),
    (10, 3): CardClass("B300",      "fp8",  "plain",  BLACKWELL, fused_gelu=True,  attention="cudnn"),
    (12, 0): CardClass("RTX 50",    "int8", "scaled", SMALL,     fused_gelu=False, attention="int8"),
    (12, 1): CardClass("DGX Spark", "int8", None,     SMALL,     fused_gelu=False, attention="comfyui"),
}
OTHER =      CardClass("other",     "int8", None,     SMALL,     fused_gelu=False, attention="comfyui")
# fmt: on


class Card(NamedTuple):
    capability: tuple[int, int]
    processors: int

    @property
    def kind(self) -> CardClass:
        return CLASSES.get(self.capability, OTHER)

    @property
    def architecture(self) -> int:
        return 10 * self.capability[0] + self.capability[1]

    @property
    def hopper(self) -> bool:
        return self.capability[0] == 9

    @property
    def fp8(self) -> bool:
        """Whether it has fp8 tensor cores. `kind` says whether they are the better choice."""
        return self.capability >= (8, 9)
