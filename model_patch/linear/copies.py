"""The 8-bit copies of mode `8bit`. They form a model of their own, so the user's stays as it is."""

import logging
from collections.abc import Hashable
from weakref import WeakValueDictionary

import torch
from torch import nn

from ...kernels.formats import Format, Quantized, Weight
from ...kernels.quantize import quantize
from ..host.modules import layer_at
from ..host.patchers import companion, network, patched_weight
from ..host.sampling import stop_if_cancelled
from ..host.types import Patcher
from .formats.converted import Copy


class QwenFast8bitLayers(nn.ModuleList):
    """ComfyUI logs this name when it loads them."""


class Copies:
    def __init__(self, patcher: Patcher, formats: dict[str, Format]) -> None:
        logging.getLogger(__name__).info("Qwen Fast: converting %d layers to 8 bits.", len(formats))
        self.layers = {name: _convert(patcher, name, format) for name, format in formats.items()}
        self.patcher = companion(patcher, QwenFast8bitLayers(self.layers.values()))


# MODELs with the same LoRAs share their copies.
_shared: WeakValueDictionary[Hashable, Copies] = WeakValueDictionary()


def copies_for(patcher: Patcher, formats: dict[str, Format]) -> Copies:
    key = (id(patcher.model), patcher.patches_uuid, patcher.load_device, *formats.items())
    copies = _shared.get(key)
    if copies is None:
        copies = _shared[key] = Copies(patcher, formats)
    return copies


def _convert(patcher: Patcher, name: str, format: Format) -> Copy:
    stop_if_cancelled()
    layer = layer_at(network(patcher), name)
    matrix = patched_weight(patcher, name, layer, "weight")
    rows = Quantized(torch.empty_like(matrix, dtype=format.dtype), matrix.new_empty(len(matrix)), format)
    quantize.reference(matrix, rows)
    bias = None if layer.bias is None else patched_weight(patcher, name, layer, "bias").cpu()
    return Copy(Weight(rows.data.cpu(), bias, rows.scale.cpu()), format)
