"""Seeded LoRAs for the seeded models, with the key names that trainers write."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..recipe import ATTENTION, FULL_BLOCKS, FULL_HEADS, MLP, MODULATION, Layer, Recipe
from .weights import normal
from .writer import drawing_device, write_tensors

STYLES = ("kohya", "peft", "lokr")
LOKR_FACTOR = 8


def seeded_lora(
    blocks: int = 2,
    heads: int = 4,
    *,
    rank: int = 8,
    alpha: float | None = None,
    style: str = "kohya",
    targets: Sequence[str] = ATTENTION + MLP,
    size: float = 0.1,
    seed: int = 0,
    device: str = "cpu",
) -> dict[str, torch.Tensor]:
    """A LoRA on the layers of every block that `targets` names.

    At strength 1 its change is `size * alpha / rank` times as large as a plain weight. `alpha` defaults to the rank.
    """
    if style not in STYLES:
        raise ValueError(f"There is no LoRA style {style!r}. Choose one of: {', '.join(STYLES)}.")
    if unknown := set(targets) - {*ATTENTION, *MLP, *MODULATION}:
        raise ValueError(f"A block has no layer {', '.join(sorted(unknown))}.")
    lora = {}
    for layer in Recipe(blocks, heads).layers():
        if layer.kind in targets:
            prefix = _prefix(style, layer)
            for suffix, (shape, spread) in factors(style, layer, rank, size).items():
                lora[f"{prefix}.{suffix}"] = (spread * normal(f"{prefix}.{suffix}", shape, seed, device)).bfloat16()
            if style != "peft" or alpha is not None:
                lora[f"{prefix}.alpha"] = torch.tensor(float(rank if alpha is None else alpha))
    return lora


def write_lora_file(path: Path, blocks: int = FULL_BLOCKS, heads: int = FULL_HEADS, **options: Any) -> Path:
    """Write `seeded_lora` to a file; by default it fits a full-size model."""
    return write_tensors(path, seeded_lora(blocks, heads, device=drawing_device(), **options))


def _prefix(style: str, layer: Layer) -> str:
    flat = layer.name.replace(".", "_")
    return {"kohya": f"lora_unet_{flat}", "peft": f"transformer.{layer.name}", "lokr": f"lycoris_{flat}"}[style]


def factors(style: str, layer: Layer, rank: int, size: float) -> dict[str, tuple[tuple[int, int], float]]:
    """Shape and standard deviation of each factor."""
    down, up = layer.inputs**-0.5, size * rank**-0.5
    if style == "lokr":
        return {
            "lokr_w1": ((LOKR_FACTOR, LOKR_FACTOR), 1.0),
            "lokr_w2_a": ((layer.outputs // LOKR_FACTOR, rank), up),
            "lokr_w2_b": ((rank, layer.inputs // LOKR_FACTOR), down),
        }
    down_name, up_name = ("lora_down", "lora_up") if style == "kohya" else ("lora_A", "lora_B")
    return {f"{down_name}.weight": ((rank, layer.inputs), down), f"{up_name}.weight": ((layer.outputs, rank), up)}
