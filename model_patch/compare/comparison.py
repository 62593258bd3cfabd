"""Samples one seed with stock and in other modes, and sets the results beside each other."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ..host.types import Patcher
from . import figures, sheet
from .trials import Trials


class Vae(Protocol):
    def decode(self, latent: Tensor) -> Tensor: ...


def compare(model: Patcher, vae: Vae, modes: Sequence[str], sampling: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
    """An IMAGE with a sheet for each picture of the batch, and the report. `sampling` holds KSampler's inputs."""
    if not modes:
        raise ValueError("Qwen Speed Compare has no mode to compare with stock. Turn on at least one `try_` switch.")
    if sampling.get("denoise", 1.0) <= 0:
        raise ValueError("Qwen Speed Compare needs denoise above 0: at 0 the model does not run.")
    trials, errors = Trials(model, modes, sampling).run()
    # Decoding comes last, so that the VAE is in no trial's VRAM.
    pictures = {mode: _decode(vae, trial.latent) for mode, trial in trials.items()}
    report = figures.build(trials, pictures, errors)
    captions = {row["mode"]: figures.captions(row) for row in report["rows"] if "error" not in row}
    columns = [sheet.Column(*captions[mode], frames) for mode, frames in pictures.items()]
    return sheet.draw(columns), report


def _decode(vae: Vae, latent: Tensor) -> Tensor:
    """Pictures as Save Image would store them: bytes, in (picture, row, column, channel) order."""
    if latent.ndim == 5:  # Layered's frames are separate pictures, which the VAE would decode as a video.
        latent = latent.transpose(1, 2).flatten(0, 1).unsqueeze(2)
    pixels = vae.decode(latent)
    return (pixels.flatten(0, -4).float().nan_to_num() * 255).clamp(0, 255).to("cpu", torch.uint8)
