"""Qwen-Image 2.1, which has one stream. We replace the whole loop, since the prefix cache is part of it."""

from . import layers
from .runner import SingleStream


class QwenImage21:
    name = "qwen_image21"
    class_name = "QwenImage21Transformer2DModel"
    roles = staticmethod(layers.roles)
    runner = SingleStream
