"""The 8-bit copies of mode `8bit`. They form a model of their own, so the user's stays as it is."""

import logging
from collections.abc import Hashable
from weakref import WeakValueDictionary

import comfy.lora
import comfy.model_management
import comfy.model_patcher
import torch
from torch import Tensor, nn

from ...kernels.formats import Format, Quantized, Weight
from ...kernels.quantize import quantize
from ..host.layers import Copy, Layer, is_quantized, stored_dtype
from ..host.version import Patcher


class QwenFast8bitLayers(nn.ModuleList):
    """ComfyUI logs this name when it loads them."""


class Copies:
    def __init__(self, patcher: Patcher, formats: dict[str, Format]) -> None:
        logging.getLogger(__name__).info("Qwen Fast: converting %d layers to 8 bits.", len(formats))
        self.layers = {name: _convert(patcher, name, format) for name, format in formats.items()}
        kind = type(patcher) if patcher.is_dynamic() else comfy.model_patcher.ModelPatcher
        self.patcher = kind(QwenFast8bitLayers(self.layers.values()), patcher.load_device, patcher.offload_device)


# MODELs with the same LoRAs share their copies.
_shared: WeakValueDictionary[Hashable, Copies] = WeakValueDictionary()


def copies_for(patcher: Patcher, formats: dict[str, Format]) -> Copies:
    key = (id(patcher.model), patcher.patches_uuid, patcher.load_device, *formats.items())
    copies = _shared.get(key)
    if copies is None:
        copies = _shared[key] = Copies(patcher, formats)
    return copies


def _convert(patcher: Patcher, name: str, format: Format) -> Copy:
    comfy.model_management.throw_exception_if_processing_interrupted()
    layer = patcher.model.diffusion_model.get_submodule(name)
    matrix = patched_weight(patcher, name, layer, "weight")
    rows = Quantized(torch.empty_like(matrix, dtype=format.dtype), matrix.new_empty(len(matrix)), format)
    quantize.reference(matrix, rows)
    bias = None if layer.bias is None else patched_weight(patcher, name, layer, "bias").cpu()
    return Copy(Weight(rows.data.cpu(), bias, rows.scale.cpu()))


def patched_weight(patcher: Patcher, name: str, layer: Layer, part: str) -> Tensor:
    """The file's values plus every LoRA, in fp32, whatever another clone has baked into the shared layer."""
    key = f"diffusion_model.{name}.{part}"
    source = patcher.backup[key].weight if key in patcher.backup else getattr(layer, part)
    source = source.to(patcher.load_device)
    source = source.dequantize() if is_quantized(source) else source.to(stored_dtype(layer, part, patcher.is_dynamic()))
    values: Tensor = comfy.lora.calculate_weight(patcher.patches.get(key, []), source.to(torch.float32, copy=True), key)
    return values
