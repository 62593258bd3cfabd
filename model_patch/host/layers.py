"""Gets a layer's weights from ComfyUI. `module.weight` itself may be off the card, and may lack its LoRAs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import comfy.ops
import torch
from torch import Tensor, nn

from ...kernels.formats import FP8_TYPES, ROTATION_GROUP, Format, Weight

Layer = Any  # one of ComfyUI's layers, or a `Copy`

PLAIN_CLASSES = ("disable_weight_init.Linear", "manual_cast.Linear")
FP8_CLASS = "fp8_ops.Linear"
MIXED_CLASS = "mixed_precision_ops.<locals>.MixedPrecisionOps.Linear"
FP8_LAYOUTS = ("TensorCoreFP8Layout", "TensorCoreFP8E4M3Layout", "TensorCoreFP8E5M2Layout")


class Storage(NamedTuple):
    """How a layer is stored, and what stock makes of it."""

    dtype: torch.dtype
    scaled: bool = False
    stock_format: Format | None = None  # what stock quantises the layer's input to
    protected: bool = False  # a quantised file keeps this layer out of 8-bit arithmetic

    @property
    def eight_bit(self) -> bool:
        return self.dtype.itemsize == 1

    @property
    def stock_is_dense(self) -> bool:
        return not self.scaled and self.stock_format is None


class Copy(nn.Module):
    """An 8-bit layer of our own, in the shape that ComfyUI loads, streams and evicts. `bias` starts with the scales."""

    comfy_cast_weights = True

    def __init__(self, weight: Weight) -> None:
        super().__init__()
        self.out_features = len(weight.data)
        self.weight_function: list[Any] = []
        self.bias_function: list[Any] = []
        self.weight = nn.Parameter(weight.data, requires_grad=False)
        parts = [part.float() for part in (weight.scale, weight.bias) if part is not None]
        self.bias = nn.Parameter(torch.cat(parts), requires_grad=False)


def is_quantized(weight: Tensor) -> bool:
    return hasattr(weight, "_qdata")


def stored_dtype(layer: Layer, name: str, dynamic: bool = False) -> torch.dtype:
    """The type on the card. Under dynamic VRAM the tensor in host memory keeps the file's type.

    `dynamic` is needed only before the first load, when the layer does not yet show it.
    """
    dtype: torch.dtype = layer._parameters[name].dtype
    return vars(layer).get(f"{name}_comfy_model_dtype") or dtype if dynamic or "_v" in vars(layer) else dtype


def storage(layer: Layer, dynamic: bool = False) -> Storage | None:
    """None for classes and formats that we do not know, such as GGUF and nvfp4."""
    kind = type(layer).__qualname__ if type(layer).__module__ == "comfy.ops" else None
    if kind not in (*PLAIN_CLASSES, FP8_CLASS, MIXED_CLASS):
        return None
    if kind == MIXED_CLASS and getattr(layer, "pre_quant_scale", None) is not None:
        return None
    weight = layer._parameters["weight"]
    if not is_quantized(weight):
        dtype = stored_dtype(layer, "weight", dynamic)
        fp8_inputs = kind == FP8_CLASS and weight.dtype == torch.float8_e4m3fn  # stock goes by the file's type here
        return Storage(dtype, False, Format.FP8 if fp8_inputs else None, kind == MIXED_CLASS)
    dtype, params = weight._qdata.dtype, weight._params
    if getattr(params, "transposed", False):
        return None
    if weight._layout_cls in FP8_LAYOUTS:
        fp8_inputs = dtype == torch.float8_e4m3fn and not layer._full_precision_mm
        return Storage(dtype, True, Format.FP8 if fp8_inputs else None, layer._full_precision_mm_config)
    if weight._layout_cls != "TensorWiseINT8Layout" or layer._full_precision_mm:
        return None
    if not params.convrot:
        return Storage(dtype, True, Format.INT8)
    return Storage(dtype, True, Format.ROTATED_INT8) if params.convrot_groupsize == ROTATION_GROUP else None


def has_functions(layer: Layer) -> bool:
    """Whether ComfyUI patches the layer on every call, as it does with LoRAs on offloaded layers."""
    return bool(layer.weight_function or layer.bias_function)


def _lease_dtype(layer: Layer, name: str, compute: torch.dtype) -> torch.dtype:
    tensor: Tensor | None = layer._parameters.get(name)
    if tensor is None or has_functions(layer):
        return compute
    if is_quantized(tensor) or isinstance(layer, Copy):
        return tensor.dtype
    dtype = stored_dtype(layer, name)
    return dtype if dtype in FP8_TYPES else compute


@contextmanager
def leased(layer: Layer, like: Tensor, requantize: bool = False) -> Iterator[Weight]:
    """The layer's patched weights on `like`'s device: in 8 bits if so stored, else in `like`'s type.

    Streamed layers share one buffer, so hold several leases only if they are resident. ComfyUI rounds a LoRA into
    a resident 8-bit weight, but not on the call that loads it and not when it streams; `requantize` always does.
    """
    data, bias, token = comfy.ops.cast_bias_weight(
        layer,
        dtype=_lease_dtype(layer, "weight", like.dtype),
        bias_dtype=_lease_dtype(layer, "bias", like.dtype),
        device=like.device,
        offloadable=True,
        compute_dtype=like.dtype,
        want_requant=requantize,
    )
    try:
        if isinstance(layer, Copy):
            rows = len(data)
            yield Weight(data, bias[rows:] if len(bias) > rows else None, bias[:rows])
        else:
            yield Weight(data._qdata, bias, data._params.scale) if is_quantized(data) else Weight(data, bias)
    finally:
        comfy.ops.uncast_bias_weight(layer, data, bias, token)
