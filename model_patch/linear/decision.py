"""Decides what each linear layer computes in."""

from enum import Enum
from typing import NamedTuple

import torch

from ...kernels.backend import Card
from ...kernels.formats import FP8_TYPES, Format
from ..host.layers import Storage


class Role(Enum):
    IMAGE = "image"  # many rows, so bound by arithmetic
    FRAGILE = "fragile"  # many rows, but the picture suffers when it is quantised
    TEXT = "text"  # few rows, so bound by reading the weight


class Choice(NamedTuple):
    format: Format | None = None  # of the input; None keeps it in 16 bits
    copy: bool = False  # whether that takes a converted copy of the weight


def choose(mode: str, stored: Storage, role: Role, patched: bool, gpu: Card) -> Choice:
    """For the modes `fast` and `8bit`, on a card that runs our kernels."""
    if stored.dtype == torch.int8:
        return Choice(stored.stock_format)
    if mode == "fast":
        return Choice(stored.stock_format if role is not Role.TEXT and gpu.fp8 else None)
    if patched and stored.dtype in FP8_TYPES:
        # Rounding a LoRA back into fp8 buries it in noise. Rotated int8 has steps three times as fine.
        return Choice(Format.ROTATED_INT8, copy=True)
    if role is not Role.IMAGE or stored.protected:
        return Choice()
    if not gpu.fp8 or stored.dtype == torch.float8_e5m2:
        return Choice(Format.ROTATED_INT8, copy=True)
    return Choice(Format.FP8, copy=not stored.eight_bit)
