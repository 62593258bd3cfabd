"""The 20B family, whose text and image have their own weights. ComfyUI keeps its loop, and we replace the block."""

from . import layers
from .runner import DualStream


class QwenImage:
    name = "qwen_image"
    class_name = "QwenImageTransformer2DModel"
    roles = staticmethod(layers.roles)
    runner = DualStream
