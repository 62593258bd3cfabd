"""Stops a run whose latent is not finite, since the VAE would turn it into a black image without a word."""

from collections.abc import Iterable
from typing import Any

import comfy.model_management
import torch
from torch import Tensor

from ..host.layers import storage
from ..host.version import Options, Patcher


def is_finite(tensors: Iterable[Any]) -> bool:
    return all(bool(x.isfinite().all()) for x in tensors if isinstance(x, Tensor) and x.is_floating_point())


def likely_cause(mode: str, patcher: Patcher, options: Options, inputs: Iterable[Any]) -> str:
    if not is_finite(inputs):
        return "the latent or the conditioning already held such values, so look at the nodes that made them"
    if patcher.model.get_dtype_inference() == torch.float16:
        return "the model runs in fp16, whose range its activations exceed; remove --fp16-unet or any fp16 override"
    if comfy.model_management.sage_attention_enabled() or "optimized_attention_override" in options:
        return "a replacement attention such as Sage overflowed, as V exceeds 65,504 in this model; turn it off"
    if mode == "8bit":
        return "8-bit arithmetic; try mode fast"
    if any((stored := storage(layer)) and stored.stock_format for layer in patcher.model.modules()):
        return "the file's 8-bit arithmetic; try weight_dtype default, or another file"
    if patcher.patches:
        return "a damaged LoRA, or one at too high a strength"
    return "damaged weights, or extreme sampler settings"
