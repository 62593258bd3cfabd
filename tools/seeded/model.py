"""A narrow Qwen-Image, loaded by ComfyUI's own loader from seeded weights in memory."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch

from ..recipe import Recipe
from .formats import seeded_state_dict

WEIGHT_DTYPES: dict[str, dict[str, Any]] = {
    "default": {},
    "fp8_e4m3fn": {"dtype": torch.float8_e4m3fn},
    "fp8_e4m3fn_fast": {"dtype": torch.float8_e4m3fn, "fp8_optimizations": True},
    "fp8_e5m2": {"dtype": torch.float8_e5m2},
}


def seeded_model(
    blocks: int = 2,
    heads: int = 4,
    *,
    dtype: torch.dtype | None = None,
    weight_dtype: str = "default",
    disable_dynamic: bool = False,
    **recipe_fields: Any,
) -> Any:
    """A new ModelPatcher, as Load Diffusion Model returns one. Other keywords are fields of `Recipe`.

    `dtype` is what the model computes in; ComfyUI's own choice is bf16 on a recent card and fp32 on a CPU.
    `weight_dtype` is the loader's input of that name. A plain fp8 model is stored in fp8 on every device.
    """
    return _load(Recipe(blocks, heads, **recipe_fields), dtype, weight_dtype, disable_dynamic)


def _load(recipe: Recipe, dtype: torch.dtype | None, weight_dtype: str, disable_dynamic: bool = False) -> Any:
    import comfy.sd

    weights = seeded_state_dict(recipe)
    options = {"dtype": torch.float8_e4m3fn if recipe.format == "fp8" else dtype} | WEIGHT_DTYPES[weight_dtype]
    if dtype is not None:
        weights = {name: w.to(dtype) if w.dtype == torch.bfloat16 else w for name, w in weights.items()}
    with loading_narrow(recipe, dtype):
        patcher = comfy.sd.load_diffusion_model_state_dict(weights, options, disable_dynamic=disable_dynamic)
    patcher.cached_patcher_init = (_load, (recipe, dtype, weight_dtype))
    return patcher


@contextmanager
def loading_narrow(recipe: Recipe, dtype: torch.dtype | None) -> Iterator[None]:
    """ComfyUI's loader reads the depth from the weights but not the width, and takes no compute dtype."""
    import comfy.model_management
    import comfy.supported_models

    cast = patch.object(
        comfy.model_management, "unet_manual_cast", lambda stored, *_: None if stored == dtype else dtype
    )
    shape = patch.object(comfy.supported_models.QwenImage, "unet_extra_config", _shape(recipe))
    with shape, nullcontext() if dtype is None else cast:
        yield


def _shape(recipe: Recipe) -> dict[str, Any]:
    shape: dict[str, Any] = {"num_attention_heads": recipe.heads, "joint_attention_dim": recipe.context_dim}
    if recipe.default_ref_method is not None:
        shape["default_ref_method"] = recipe.default_ref_method
    return shape
