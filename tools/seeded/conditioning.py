"""Seeded stand-ins for what the text encoder and the VAE hand to a sampler."""

from collections.abc import Sequence
from typing import Any

import torch

from ..recipe import CONTEXT_DIM
from .weights import normal


def seeded_conditioning(
    tokens: int = 16,
    seed: int = 0,
    *,
    context_dim: int = CONTEXT_DIM,
    references: Sequence[tuple[int, int]] = (),
    method: str | None = None,
    masked: int = 0,
    zero_rows: int = 0,
) -> list[list[Any]]:
    """A CONDITIONING of `tokens` text rows, of which the first `zero_rows` are zero and the last `masked` are masked.

    `references` gives each reference image's width and height in pixels.
    """
    if not 0 <= masked < tokens:
        raise ValueError(f"Cannot mask {masked} of {tokens} tokens.")
    text = normal("text", (1, tokens, context_dim), seed)
    text[:, :zero_rows] = 0
    extras: dict[str, Any] = {"pooled_output": None}
    if masked:
        extras["attention_mask"] = (torch.arange(tokens) < tokens - masked).long()[None]
    if references:
        extras["reference_latents"] = [
            normal(f"reference {index}", _latent_shape(*size), seed) for index, size in enumerate(references)
        ]
    if method is not None:
        extras["reference_latents_method"] = method
    return [[text, extras]]


def seeded_latent(width: int, height: int, seed: int = 0, *, batch: int = 1, frames: int = 1) -> dict[str, Any]:
    """A LATENT for a picture of that size in pixels."""
    return {"samples": normal("latent", _latent_shape(width, height, batch, frames), seed)}


def _latent_shape(width: int, height: int, batch: int = 1, frames: int = 1) -> tuple[int, ...]:
    return batch, 16, frames, height // 8, width // 8
