"""A seeded Qwen3-VL, the text encoder of Qwen-Image 2.1: the 8B in a file, or a smaller one in memory."""

import functools
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

from ..recipe import Layer, Recipe
from .formats import Tensors, quantise
from .text_encoder import DISTINCT_TOKENS, Size
from .weights import normal
from .writer import drawing_device, write_tensors

FORMATS = ("int8_convrot", "fp8_scaled", "bf16")
FULL = Size(layers=36, heads=32, key_heads=8, hidden=12288, vision_blocks=27, vision_heads=16, vision_hidden=4304)
VISION_HEAD_WIDTH = 72
MODEL_TYPE = "qwen3vl_8b"


def vision_config(size: Size) -> dict[str, Any]:
    """The 8B feeds its decoder from three of the tower's blocks, and a smaller one from its first."""
    return {
        "hidden_size": VISION_HEAD_WIDTH * size.vision_heads,
        "num_heads": size.vision_heads,
        "intermediate_size": size.vision_hidden,
        "depth": size.vision_blocks,
        "deepstack_visual_indexes": [8, 16, 24] if size.vision_blocks == FULL.vision_blocks else [0],
    }


def _vision_of(size: Size) -> AbstractContextManager[object]:
    from comfy.text_encoders import qwen3vl

    return patch.dict(qwen3vl.QWEN3VL_VISION, {MODEL_TYPE: vision_config(size)})


def _shapes(size: Size) -> dict[str, torch.Size]:
    """The names come from ComfyUI, so `start_host` comes first."""
    from comfy.text_encoders.qwen3vl import Qwen3VL

    with torch.device("meta"), _vision_of(size):
        encoder = Qwen3VL(size.config, torch.bfloat16, "meta", torch.nn)
    return {name: empty.shape for name, empty in encoder.state_dict().items()}


def _seeded(name: str, shape: torch.Size, device: str) -> torch.Tensor:
    """Linear layers keep their input's variance, and no bias or norm is trivial."""
    if len(shape) == 1:
        return 0.2 * normal(name, shape, 0, device) + name.endswith("weight")
    if name.endswith(("embed_tokens.weight", "lm_head.weight")):
        return normal(name, (DISTINCT_TOKENS, shape[1]), 0, device)
    return normal(name, shape, 0, device).mul_(shape[1:].numel() ** -0.5)


def _stored(name: str, shape: torch.Size, format: str, dtype: torch.dtype, device: str) -> Tensors:
    """By the last part of their names. As in the published int8 file, the vision tower stays in 16 bits."""
    values, stored = _seeded(name, shape, device), name.rpartition(".")[2]
    if format == "bf16" or len(shape) == 1 or name.startswith("visual."):
        tensors = {stored: values.to(dtype)}
    else:
        tensors = quantise(Recipe(format=format), Layer(name, shape[0], shape[1]), values)
    rows = torch.arange(shape[0], device=device) % len(values)  # a table of tokens repeats its rows
    repeats = len(values) < shape[0]
    return {part: tensor[rows] if repeats and tensor.ndim == 2 else tensor for part, tensor in tensors.items()}


def _tensors(size: Size, format: str, dtype: torch.dtype, repeat_blocks: bool) -> Iterator[tuple[str, torch.Tensor]]:
    if format not in FORMATS:
        raise ValueError(f"Qwen3-VL has no format {format!r}. Choose one of: {', '.join(FORMATS)}.")
    device = drawing_device()
    stored = functools.cache(_stored)
    for name, shape in _shapes(size).items():
        drawn_as = re.sub(r"\.\d+\.", ".0.", name, count=1) if repeat_blocks else name
        for part, tensor in stored(drawn_as, shape, format, dtype, device).items():
            yield f"{name.rpartition('.')[0]}.{part}", tensor


def write_qwen3_vl_file(path: Path, format: str = "int8_convrot", size: Size = FULL) -> Path:
    """9.4 GB in 8 bits. The blocks repeat one set of weights, which changes no timing and is quick to write."""
    tensors = {_as_published(name): tensor for name, tensor in _tensors(size, format, torch.bfloat16, True)}
    return write_tensors(path, tensors)


def _as_published(name: str) -> str:
    """ComfyUI tells this encoder by the vision tower's place."""
    return f"model.{name}" if name.startswith("visual.") else name.replace("model.lm_head", "lm_head")


def qwen3_vl_weights(size: Size, format: str, dtype: torch.dtype = torch.bfloat16) -> Tensors:
    """Under the names that ComfyUI's model has. Unlike the file's, all blocks differ."""
    return {name: tensor.cpu() for name, tensor in _tensors(size, format, dtype, False)}


def load_qwen3_vl(weights: Tensors, size: Size, family: Any = None) -> Any:
    """A CLIP. `family` is ComfyUI's module for Qwen-Image 2.1's encoder; without it, the plain Qwen3-VL is made."""
    import comfy.sd
    from comfy.text_encoders import qwen3vl

    tokenizer = _tokenizer(family.QwenImage21Tokenizer if family else _plain_tokenizer)
    model = (family or qwen3vl).te(**comfy.sd.llama_detect([weights]))
    target = SimpleNamespace(params={}, clip=model, tokenizer=lambda **_: tokenizer)
    options = {f"{MODEL_TYPE}_model_config": size.config, "initial_device": torch.device("cpu")}
    with _vision_of(size):
        return comfy.sd.CLIP(target, state_dict=[dict(weights)], model_options=options)


def _plain_tokenizer() -> Any:
    from comfy.text_encoders import qwen3vl

    return qwen3vl.tokenizer(MODEL_TYPE)()


@functools.cache
def _tokenizer(make: Any) -> Any:
    return make()
