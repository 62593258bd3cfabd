"""What each class of card uses. Only Hopper's row is timed; docs/cards.md gives the grounds for the others."""

from __future__ import annotations

from typing import NamedTuple


class Tile(NamedTuple):
    """How the 8-bit product is cut up."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    tma: bool = False  # one program stays on each processor, fed by the tensor memory accelerator


class CardClass(NamedTuple):
    name: str
    product: str  # what mode 8bit multiplies in: "fp8" or "int8"
    tile: Tile
    fused_gelu: bool  # whether cuBLASLt's product with GELU beats the two apart
    attention: str  # "cudnn", or "comfyui" for the back end that ComfyUI has chosen


SMALL = Tile(128, 128, 64, 4, 4)  # consumer cards share 99 KiB
LARGE = Tile(128, 256, 128, 8, 3, tma=True)

# fmt: off
CLASSES = {
    (8, 0):  CardClass("A100",      "int8", SMALL, fused_gelu=False, attention="comfyui"),
    (8, 6):  CardClass("RTX 30",    "int8", SMALL, fused_gelu=False, attention="comfyui"),
    (8, 9):  CardClass("RTX 40",    "int8", SMALL, fused_gelu=False, attention="comfyui"),
    (9, 0):  CardClass("Hopper",    "fp8",  LARGE, fused_gelu=True,  attention="cudnn"),
    (10, 0): CardClass("B200",      "fp8",  LARGE, fused_gelu=True,  attention="cudnn"),
    (10, 3): CardClass("B300",      "fp8",  LARGE, fused_gelu=True,  attention="cudnn"),
    (12, 0): CardClass("RTX 50",    "int8", SMALL, fused_gelu=False, attention="comfyui"),
    (12, 1): CardClass("DGX Spark", "int8", SMALL, fused_gelu=False, attention="comfyui"),
}
OTHER =      CardClass("other",     "int8", SMALL, fused_gelu=False, attention="comfyui")
# fmt: on


class Card(NamedTuple):
    capability: tuple[int, int]
    processors: int

    @property
    def kind(self) -> CardClass:
        return CLASSES.get(self.capability, OTHER)

    @property
    def hopper(self) -> bool:
        return self.capability[0] == 9

    @property
    def fp8(self) -> bool:
        """Whether it has fp8 tensor cores. `kind.product` says whether they are the better choice."""
        return self.capability >= (8, 9)
