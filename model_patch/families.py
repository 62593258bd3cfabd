"""The model families that we run."""

from torch import nn

from .qwen_image import QwenImage
from .qwen_image21 import QwenImage21
from .runtime.family import DiffusionFamily

FAMILIES: tuple[DiffusionFamily, ...] = (QwenImage(), QwenImage21())


def family_of(network: nn.Module) -> DiffusionFamily | None:
    """By the exact class: other architectures, and other packs' models, subclass these."""
    return next((family for family in FAMILIES if family.class_name == type(network).__name__), None)
