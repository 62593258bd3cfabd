"""Reads the parts of comfy-kitchen's quantised tensors."""

import importlib
from typing import Any

from torch import Tensor

from ...kernels.formats import ROTATION_GROUP, Weight
from ...kernels.kitchen_layouts import MXFP8, NVFP4, W4A4, W4A8, Layout

LAYOUTS = {
    "TensorCoreNVFP4Layout": NVFP4,
    "TensorCoreMXFP8Layout": MXFP8,
    "TensorCoreConvRotW4A4Layout": W4A4,
    "AsymW4A8Int8Layout": W4A8,
}


def parts(weight: Any, bias: Tensor | None) -> Weight:
    """What comfy-kitchen calls `scale` is in some layouts a scale for each block."""
    data, params, layout = weight._qdata, weight._params, LAYOUTS.get(weight._layout_cls)
    if layout is NVFP4:
        return Weight(data, bias, params.scale, block_scale=params.block_scale)
    if layout is MXFP8:
        return Weight(data, bias, block_scale=params.scale)
    if layout is W4A8:
        return Weight(data, bias, params.s_channel, block_scale=params.scale, codebook=params.codebook)
    return Weight(data, bias, params.scale)


def layout_of(weight: Any) -> Layout | None:
    """None also for the options that our kernels do not read: another rotation, or a correction for each block."""
    params, layout = weight._params, LAYOUTS.get(weight._layout_cls)
    if layout is None or not layout.rotated:
        return layout
    if params.convrot_groupsize != ROTATION_GROUP or getattr(params, "correction", None) is not None:
        return None
    return layout._replace(block=params.group_size) if layout is W4A8 else layout


def asks_for_int4(weight: Any) -> bool:
    """Whether comfy-kitchen's CUDA code multiplies by it on int4 tensor cores, on a card that has those."""
    registry = importlib.import_module("comfy_kitchen.registry").registry
    return getattr(weight._params, "linear_dtype", None) == "int4" and bool(registry.is_available("cuda"))
