"""A seeded Qwen2.5-VL-7B in scaled fp8, the text encoder of the 20B models. ComfyUI builds it at one size only."""

import re
from collections.abc import Iterator
from pathlib import Path

import torch

from .formats import FP8, FP8_MAX
from .weights import normal
from .writer import write_safetensors

Layout = dict[str, tuple[torch.Size, torch.dtype]]
MARKER = "scaled_fp8"  # its type is that of the scaled weights
SCALE = ".scale_weight"
LARGEST_DRAW = 8.0  # in standard deviations


def encoder_layout() -> Layout:
    """Shape and type of each tensor in the file. The names come from ComfyUI, so `start_host` comes first."""
    from comfy.text_encoders.llama import Qwen25_7BVLI

    with torch.device("meta"):
        encoder = Qwen25_7BVLI({}, torch.bfloat16, "meta", torch.nn)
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
    device = "cuda" if torch.cuda.is_available() else "cpu"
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
