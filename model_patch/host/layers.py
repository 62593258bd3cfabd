"""Reads ComfyUI's layers. `layer.weight` itself may be off the card, and may lack its LoRAs."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import comfy.lora
import comfy.model_patcher
import comfy.ops
import torch
from torch import Tensor

from ...kernels.formats import FP8_TYPES, Weight
from . import kitchen, overrides
from .types import Layer


class Operations(Enum):
    """ComfyUI's sets of layer classes. The file and the loader's `weight_dtype` decide which one a model gets."""

    PLAIN = ("disable_weight_init.Linear", "manual_cast.Linear")
    FP8 = ("fp8_ops.Linear",)  # casts the input to fp8 too
    MIXED = ("mixed_precision_ops.<locals>.MixedPrecisionOps.Linear",)  # the file gives each layer's format


INT8_LAYOUT = "TensorWiseINT8Layout"
OPERATIONS = {name: operations for operations in Operations for name in operations.value}


class StoredWeight(NamedTuple):
    """How one of ComfyUI's own linear layers holds its weight."""

    operations: Operations
    dtype: torch.dtype  # of the values on the card
    file_dtype: torch.dtype
    layout: str | None = None  # comfy-kitchen's name for a weight with scales
    rotation: int | None = None  # the columns in each Hadamard-rotated group
    full_precision: bool = False  # stock multiplies in 16 bits, because the file or the card asks for it
    file_asks_full_precision: bool = False


def describe(layer: Layer, dynamic: bool) -> StoredWeight | None:
    """None for other packs' classes, and for weights that are transposed or whose input is scaled first."""
    operations = OPERATIONS.get(type(layer).__qualname__) if type(layer).__module__ == "comfy.ops" else None
    if operations is None or getattr(layer, "pre_quant_scale", None) is not None:
        return None
    weight = _parameter(layer, "weight")
    if not is_quantized(weight):
        return StoredWeight(operations, stored_dtype(layer, "weight", dynamic), weight.dtype)
    if getattr(weight._params, "transposed", False):
        return None
    rotation = weight._params.convrot_groupsize if getattr(weight._params, "convrot", False) else None
    precision = bool(layer._full_precision_mm), bool(layer._full_precision_mm_config)
    return StoredWeight(operations, weight._qdata.dtype, weight._qdata.dtype, weight._layout_cls, rotation, *precision)


def _parameter(layer: Layer, part: str) -> Any:
    """Ten times as fast as `getattr`, which matters at a thousand layers a step."""
    return layer._parameters.get(part)


def has_bias(layer: Layer) -> bool:
    return _parameter(layer, "bias") is not None


def is_quantized(weight: Tensor) -> bool:
    return hasattr(weight, "_qdata")


def stored_dtype(layer: Layer, part: str, dynamic: bool = False) -> torch.dtype:
    """The type on the card. Under dynamic VRAM the tensor in RAM keeps the file's type.

    `dynamic` is needed only before the first load, when the layer does not yet show it.
    """
    dtype: torch.dtype = _parameter(layer, part).dtype
    return vars(layer).get(f"{part}_comfy_model_dtype") or dtype if dynamic or "_v" in vars(layer) else dtype


def dequantized(source: Tensor, layer: Layer, part: str, dynamic: bool) -> Tensor:
    """The values that stock computes with, where `source` is that part of the layer as the file holds it."""
    return source.dequantize() if is_quantized(source) else source.to(stored_dtype(layer, part, dynamic))


def has_functions(layer: Layer) -> bool:
    """Whether ComfyUI patches the layer on every call, as it does with LoRAs on offloaded layers.

    GGUF's loader does so through `patches` on a packed weight or bias.
    """
    weight, bias = _parameter(layer, "weight"), _parameter(layer, "bias")
    if layer.bias_function or getattr(weight, "patches", None) or getattr(bias, "patches", None):
        return True
    return any(type(function) is not LoraWeightFunction for function in layer.weight_function)


def is_patched_as_it_loads(layer: Layer) -> bool:
    """Dynamic VRAM bakes a patch in whenever it copies the layer to the card."""
    return any(vars(layer).get(f"{part}_lowvram_function") is not None for part in ("weight", "bias"))


def has_foreign_functions(layer: Layer) -> bool:
    """Functions that no patch accounts for, and that may so give another result at each call."""
    functions = (*layer.weight_function, *layer.bias_function)
    return any(type(function) not in (LoraWeightFunction, comfy.model_patcher.LowVramPatch) for function in functions)


@dataclass(frozen=True, eq=False)
class LoraWeightFunction:
    """The weight function by which ComfyUI's own layer gets the LoRAs that we keep beside its weight."""

    key: str
    patches: list[Any]

    def __call__(self, weight: Tensor) -> Tensor:
        patched: Tensor = comfy.lora.calculate_weight(self.patches, weight.to(torch.float32, copy=True), self.key)
        return patched.to(weight.dtype)


def own_tensors(layer: Layer) -> list[Tensor]:
    """The weight, its scales and the bias, wherever they now are."""
    parts = _unwrapped(_parameter(layer, "weight"), _parameter(layer, "bias"))
    return [part for part in parts if isinstance(part, Tensor)]


def _unwrapped(weight: Any, bias: Tensor | None) -> Weight:
    return kitchen.parts(weight, bias) if is_quantized(weight) else Weight(weight, bias)


def _fetched_dtype(layer: Layer, part: str, compute: torch.dtype | None) -> torch.dtype | None:
    tensor: Tensor | None = _parameter(layer, part)
    if tensor is None or has_functions(layer):
        return compute
    if is_quantized(tensor) or compute is None:
        return tensor.dtype
    dtype = stored_dtype(layer, part)
    return dtype if dtype in FP8_TYPES else compute


@contextmanager
def fetch(layer: Layer, like: Tensor, requantize: bool = False, cast: bool = True) -> Iterator[Weight]:
    """The layer's patched weights on `like`'s device. With `cast`, all but 8-bit values come in `like`'s type.

    Streamed layers share one buffer, so fetch several at once only if they are resident. ComfyUI rounds a LoRA into
    a resident 8-bit weight, but not on the call that loads it and not when it streams; `requantize` always does.
    """
    compute = like.dtype if cast else None
    only_our_lora = layer.weight_function and not has_functions(layer)  # the caller then adds that LoRA itself
    with overrides.without_weight_functions(layer) if only_our_lora else nullcontext():
        data, bias, token = comfy.ops.cast_bias_weight(
            layer,
            dtype=_fetched_dtype(layer, "weight", compute),
            bias_dtype=_fetched_dtype(layer, "bias", compute),
            device=like.device,
            offloadable=True,
            compute_dtype=like.dtype,
            want_requant=requantize,
        )
    try:
        yield _unwrapped(data, bias)
    finally:
        comfy.ops.uncast_bias_weight(layer, data, bias, token)
