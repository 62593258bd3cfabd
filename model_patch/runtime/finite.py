"""Stops a run whose latent is not finite, since the VAE would turn it into a black image without a word."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..host.hooks import attention_may_use_fp16
from ..host.types import Options, Patcher
from ..linear.formats import recognise


def is_finite(tensors: Iterable[object]) -> bool:
    return all(bool(x.isfinite().all()) for x in tensors if isinstance(x, Tensor) and x.is_floating_point())


def likely_cause(mode: str, patcher: Patcher, options: Options, inputs: Iterable[object]) -> str:
    if not is_finite(inputs):
        return "the latent or the conditioning already held such values, so look at the nodes that made them"
    if patcher.model.get_dtype_inference() == torch.float16:
        return "the model runs in fp16, whose range its activations exceed; remove --fp16-unet or any fp16 override"
    if attention_may_use_fp16(options):
        return "a replacement attention such as Sage overflowed, as V exceeds 65,504 in this model; turn it off"
    if mode == "8bit":
        return "8-bit arithmetic; try mode fast"
    if any((format := recognise(layer)) and format.stock_input for layer in patcher.model.modules()):
        return "the file's 8-bit arithmetic; try weight_dtype default, or another file"
    if patcher.patches:
        return "a damaged LoRA, or one at too high a strength"
    return "damaged weights, or extreme sampler settings"
