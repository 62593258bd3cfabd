"""All that decides which kernels a block launches, besides its layers and the shapes of its inputs."""

from typing import NamedTuple

import torch

from ...kernels import backend, probes
from ...kernels.backend import Refusal
from ...kernels.cards import Card
from ..settings import Settings


class Policy(NamedTuple):
    mode: str
    fuse_text_qkv: bool
    dtype: torch.dtype  # what the model computes in
    card: Card | None  # None where our kernels do not run
    why_no_kernels: Refusal | None  # None also when the user has turned them off

    @classmethod
    def of(cls, settings: Settings, device: torch.device, dtype: torch.dtype) -> "Policy":
        refusal = probes.native_refusal(device, dtype) if settings.native_kernels else None
        card = backend.card(device) if settings.native_kernels and refusal is None else None
        return cls(settings.mode, settings.fuse_text_qkv, dtype, card, refusal)

    @property
    def stock_arithmetic(self) -> bool:
        """Without our kernels there is nothing to gain by rounding otherwise, so every mode gives stock's very bits."""
        return self.mode == "exact" or self.card is None
