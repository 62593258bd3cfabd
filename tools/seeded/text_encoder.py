"""A seeded Qwen2.5-VL, the text encoder of the 20B models: the 7B in a file, or a smaller one in memory."""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from .formats import FP8, FP8_MAX
from .weights import normal
from .writer import drawing_device, write_safetensors

Layout = dict[str, tuple[torch.Size, torch.dtype]]
MARKER = "scaled_fp8"  # its type is that of the scaled weights
SCALE = ".scale_weight"
LARGEST_DRAW = 8.0  # in standard deviations
DISTINCT_TOKENS = 1021  # in a smaller encoder; drawing all 152,064 would take most of its time


class Size(NamedTuple):
    """The 7B's, by default."""

    layers: int = 28
    heads: int = 28
    key_heads: int = 4
    head_width: int = 128
    hidden: int = 18944
    vision_blocks: int = 32  # the last attends over the whole picture, as each eighth does
    vision_heads: int = 16
    vision_hidden: int = 3420

    @property
    def config(self) -> dict[str, int]:
        return {
            "num_hidden_layers": self.layers,
            "hidden_size": self.head_width * self.heads,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.key_heads,
            "intermediate_size": self.hidden,
        }


FULL = Size()


@contextmanager
def _vision_of(size: Size) -> Iterator[None]:
    """ComfyUI has no setting for the size of the vision tower."""
    from comfy.text_encoders import qwen_vl

    build = qwen_vl.Qwen2VLVisionTransformer

    def resized(**options: Any) -> Any:
        options |= {"hidden_size": 80 * size.vision_heads, "intermediate_size": size.vision_hidden}
        tower = build(**options, num_heads=size.vision_heads, num_layers=size.vision_blocks)
        tower.fullatt_block_indexes = sorted({*range(7, size.vision_blocks, 8), size.vision_blocks - 1})
        return tower

    with patch.object(qwen_vl, "Qwen2VLVisionTransformer", resized):
        yield


def encoder_layout(size: Size = FULL) -> Layout:
    """Shape and type of each tensor in the file. The names come from ComfyUI, so `start_host` comes first."""
    from comfy.text_encoders.llama import Qwen25_7BVLI

    with torch.device("meta"), _vision_of(size):
        encoder = Qwen25_7BVLI(size.config, torch.bfloat16, "meta", torch.nn)
    layout: Layout = {name: (empty.shape, torch.bfloat16) for name, empty in encoder.state_dict().items()}
    for name, module in encoder.named_modules():
        if isinstance(module, torch.nn.Linear):
            layout[f"{name}.weight"] = (module.weight.shape, FP8)
            layout[name + SCALE] = (torch.Size(), torch.float32)
    return layout | {MARKER: (torch.Size([2]), FP8)}


def write_text_encoder_file(path: Path, seed: int = 0) -> Path:
    """8.3 GB. The layers repeat one set of weights, which changes no timing and makes the file quick to write."""
    layout = encoder_layout()
    size = sum(shape.numel() * dtype.itemsize for shape, dtype in layout.values())
    device = drawing_device()
    return write_safetensors(path, _tensors(layout, seed, device), size, len(layout))


def _tensors(layout: Layout, seed: int, device: str) -> Iterator[tuple[str, torch.Tensor]]:
    drawn: dict[tuple[str, torch.Size], torch.Tensor] = {}
    for name, (shape, dtype) in layout.items():
        kind = (re.sub(r"\.\d+\.", ".", name, count=1), shape)
        if kind not in drawn:
            drawn[kind] = _seeded(name, layout, seed, device).to(dtype)
        yield name, drawn[kind]


def _seeded(name: str, layout: Layout, seed: int, device: str) -> torch.Tensor:
    """Linear layers keep their input's variance."""
    shape, dtype = layout[name]
    if name.endswith(SCALE):
        inputs = layout[name.removesuffix(SCALE) + ".weight"][0][1]
        return torch.tensor(inputs**-0.5 * LARGEST_DRAW / FP8_MAX)
    if name == MARKER or name.endswith("bias"):
        return torch.zeros(shape)
    if len(shape) == 1:
        return torch.ones(shape)
    values = normal(name, shape, seed, device)
    if dtype == FP8:
        return values.mul_(FP8_MAX / LARGEST_DRAW).clamp_(-FP8_MAX, FP8_MAX)
    return values if "embed_tokens" in name else values.mul_(shape[1:].numel() ** -0.5)


def encoder_weights(size: Size, fp8: bool, dtype: torch.dtype = torch.bfloat16) -> dict[str, torch.Tensor]:
    """As a file holds them. Unlike the 7B's, all layers differ, and no bias or norm is trivial."""
    layout, device = encoder_layout(size), drawing_device()
    weights = {}
    for name, (shape, stored) in layout.items():
        if "embed_tokens" in name:
            rows = normal(name, (DISTINCT_TOKENS, shape[1]), 0).to(dtype)
            weights[name] = rows[torch.arange(shape[0]) % DISTINCT_TOKENS]
            continue
        values = _seeded(name, layout, 0, device)
        if len(shape) == 1 and name != MARKER:
            values += 0.2 * normal(name, shape, 0)
        weights[name] = values.to(dtype if stored == torch.bfloat16 else stored).cpu()
    return weights if fp8 else widened(weights, dtype)


def widened(weights: dict[str, torch.Tensor], dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """Without fp8 and its scales."""
    plain = {name: values for name, values in weights.items() if name != MARKER and not name.endswith(SCALE)}
    for name, scale in weights.items():
        if name.endswith(SCALE):
            weight = name.removesuffix(SCALE) + ".weight"
            plain[weight] = weights[weight].float() * scale
    return {name: values.to(dtype) for name, values in plain.items()}


def load_text_encoder(weights: dict[str, torch.Tensor], size: Size, **config: float) -> Any:
    """A CLIP, as Load CLIP makes it of a file of the 7B. `config` changes more of ComfyUI's settings."""
    import comfy.sd
    import comfy.utils
    from comfy.text_encoders import qwen_image

    weights, _ = comfy.utils.convert_old_quants(dict(weights), model_prefix="", metadata={})
    model = qwen_image.te(**comfy.sd.llama_detect([weights]))
    target = SimpleNamespace(params={}, clip=model, tokenizer=lambda **_: _tokenizer())
    options = {"qwen25_7b_model_config": size.config | config, "initial_device": torch.device("cpu")}
    with _vision_of(size):
        return comfy.sd.CLIP(target, state_dict=[weights], model_options=options)


@functools.cache
def _tokenizer() -> Any:
    from comfy.text_encoders.qwen_image import QwenImageTokenizer

    return QwenImageTokenizer()
