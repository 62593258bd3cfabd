"""Which weights a Qwen-Image checkpoint holds, and what to say about one that holds something else.

ComfyUI only logs a missing weight, and then samples with zeros or uninitialised memory in its place.
"""

import importlib.util
import re
from collections.abc import Collection
from pathlib import Path

import torch

from .errors import CheckpointError, abridged
from .files import Weights

Shapes = dict[str, tuple[int, ...]]

HEADS = 24
HEAD_DIM = 128
WIDTH = HEADS * HEAD_DIM
CONTEXT_DIM = 3584

_BLOCKS, _BLOCKS_21 = 60, 32
_BLOCK_NAME = re.compile(r"transformer_blocks\.(?P<index>\d{1,3})\.(?:img_mlp|img_mod|txt_mod)\.")
# The text stream ends with the last block, where only its keys and values still reach the picture.
_UNUSED_IN_LAST_BLOCK = ("attn.add_q_proj.", "attn.norm_added_q.", "attn.to_add_out.", "txt_mlp.")
_NEVER_ZERO = (".weight", ".weight_scale", ".scale_weight", ".weight_scale_2", ".comfy_quant")
_LOOKALIKES = {
    re.compile(r"(^|\.)(controlnet_blocks|control_blocks)\."): (
        "it is a ControlNet, not a model. Load it with a ControlNet or model patch loader node."
    ),
    re.compile(r"\.qweight$"): (
        "its weights are packed in a format that ComfyUI does not read (such as Nunchaku's). Use that format's loader."
    ),
}
# Matched at a name's start: an all-in-one checkpoint of another architecture holds these too, under prefixes.
_COMPANIONS = {
    re.compile(r"decoder\.(conv1|conv_in)\."): (
        "it is a VAE, not a diffusion model. Move it to models/vae and load it with Load VAE."
    ),
    re.compile(r"(model\.)?(language_model\.)?embed_tokens\.|text_model\.embeddings\.|encoder\.block\."): (
        "it is a text encoder, not a diffusion model. Move it to models/text_encoders and load it with Load CLIP."
    ),
}


def block_count(names: Collection[str]) -> int:
    return 1 + max((int(match["index"]) for match in map(_BLOCK_NAME.match, names) if match), default=0)


def is_qwen_image21(names: Collection[str]) -> bool:
    return "txt_in.text_norm.weight" in names


def has_full_depth(names: Collection[str]) -> bool:
    return block_count(names) >= (_BLOCKS_21 if is_qwen_image21(names) else _BLOCKS)


def missing_weights(names: Collection[str]) -> list[str]:
    """Of those that the picture depends on."""
    needed = _qwen_image21_names(names) if is_qwen_image21(names) else expected_shapes(block_count(names))
    unused = _unused_layers(names)
    return [name for name in needed if name not in names and not name.startswith(unused)]


def never_zero(names: Collection[str]) -> set[str]:
    """Those that the picture depends on, and that no trained model has as zeros. A bias may well be zero."""
    unused = _unused_layers(names)
    return {name for name in names if name.endswith(_NEVER_ZERO) and not name.startswith(unused)}


def with_unused_layers(weights: Weights) -> Weights:
    """Zeros for unused layers that were pruned. They still run, and ComfyUI would leave them uninitialised."""
    if is_qwen_image21(weights):
        return weights
    blocks = block_count(weights)
    pruned = {name: shape for name, shape in expected_shapes(blocks).items() if name not in weights}
    keys = f"transformer_blocks.{blocks - 1}.attn.add_k_proj"
    dtype = weights["txt_norm.weight" if f"{keys}.comfy_quant" in weights else f"{keys}.weight"].dtype
    layers = {name.removesuffix(".weight") for name in pruned}
    # A format or a scale that is left of a pruned layer does not describe the zeros.
    kept = {name: w for name, w in weights.items() if name.rpartition(".")[0] not in layers or name.endswith(".bias")}
    return kept | {name: torch.zeros(shape, dtype=dtype) for name, shape in pruned.items()}


def check_architecture(file: Path, weights: Weights, has_lora: bool) -> None:
    for pattern, cause in _LOOKALIKES.items():
        if any(map(pattern.search, weights)):
            raise CheckpointError(file, cause)
    if is_qwen_image21(weights):
        if importlib.util.find_spec("comfy.ldm.qwen_image21") is None:
            raise CheckpointError(file, "it is Qwen-Image 2.1, which this ComfyUI does not have yet. Update ComfyUI.")
    elif not _is_dual_stream(weights):
        raise CheckpointError(file, _what_else(weights, has_lora))


def check_complete(file: Path, weights: Weights) -> None:
    """Every weight is there, and for the 20B family has the shape that ComfyUI builds."""
    if missing := missing_weights(weights):
        raise CheckpointError(
            file, f"missing weights: {abridged(missing)}. If this is one shard of a set, keep the set's file names."
        )
    shapes = {} if is_qwen_image21(weights) else expected_shapes(block_count(weights))
    for name, shape in shapes.items():
        found = tuple(weights[name].shape) if name in weights else shape
        # Quantised formats may pack a row, and ComfyUI takes the number of input channels from the file.
        rows_only = name == "img_in.weight" or f"{name.removesuffix('.weight')}.comfy_quant" in weights
        if (found[:1] != shape[:1]) if rows_only else (found != shape):
            raise CheckpointError(file, f"{name} has shape {list(found)}, where Qwen-Image has {list(shape)}.")


def expected_shapes(blocks: int) -> Shapes:
    """The weights of the 20B family, less those that only some variants have."""
    shapes = {
        "txt_norm.weight": (CONTEXT_DIM,),
        **_linear("img_in", 64, WIDTH),
        **_linear("txt_in", CONTEXT_DIM, WIDTH),
        **_linear("time_text_embed.timestep_embedder.linear_1", 256, WIDTH),
        **_linear("time_text_embed.timestep_embedder.linear_2", WIDTH, WIDTH),
        **_linear("norm_out.linear", WIDTH, 2 * WIDTH),
        **_linear("proj_out", WIDTH, 64),
    }
    block = _block_shapes()
    return shapes | {f"transformer_blocks.{i}.{name}": shape for i in range(blocks) for name, shape in block.items()}


def _block_shapes() -> Shapes:
    shapes: Shapes = {f"attn.norm_{name}.weight": (HEAD_DIM,) for name in ("q", "k", "added_q", "added_k")}
    for name in ("to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"):
        shapes |= _linear(f"attn.{name}", WIDTH, WIDTH)
    for stream in ("img", "txt"):
        shapes |= _linear(f"{stream}_mod.1", WIDTH, 6 * WIDTH)
        shapes |= _linear(f"{stream}_mlp.net.0.proj", WIDTH, 4 * WIDTH)
        shapes |= _linear(f"{stream}_mlp.net.2", 4 * WIDTH, WIDTH)
    return shapes


def _linear(name: str, inputs: int, outputs: int) -> Shapes:
    return {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}


def _unused_layers(names: Collection[str]) -> tuple[str, ...]:
    last = block_count(names) - 1
    return tuple(f"transformer_blocks.{last}.{layer}" for layer in _UNUSED_IN_LAST_BLOCK)


def _qwen_image21_names(names: Collection[str]) -> list[str]:
    merged_mlp = any(name.endswith(".img_mlp.gate_up.weight") for name in names)
    block = [f"attn.{name}" for name in ("to_q", "to_k", "to_v", "to_out.0", "norm_q", "norm_k")]
    block += [f"img_mlp.{name}" for name in (("gate_up", "out") if merged_mlp else ("gate_layer", "proj", "out"))]
    layers = ["img_in", "txt_in.in_layer", "txt_in.out_layer", "modulation.1", "norm_out.linear", "proj_out"]
    layers += [f"time_text_embed.timestep_embedder.linear_{i}" for i in (1, 2)]
    layers += [f"transformer_blocks.{i}.{name}" for i in range(block_count(names)) for name in block]
    return [f"{layer}.weight" for layer in layers]


def _what_else(names: Collection[str], has_lora: bool) -> str:
    if has_lora:
        return "it is a LoRA, not a model. Move it to models/loras and apply it with a LoRA loader node."
    if not names:
        return "it holds no weights."
    for pattern, cause in _COMPANIONS.items():
        if any(map(pattern.match, names)):
            return cause
    return "it is not a Qwen-Image model but another architecture. Load it with ComfyUI's own loader for it."


def _is_dual_stream(weights: Weights) -> bool:
    """Other models reuse Qwen-Image's names with another text width. A lone shard may have only blocks to show."""
    if "txt_norm.weight" in weights:
        return weights["txt_norm.weight"].shape == (CONTEXT_DIM,)
    return any(
        name.endswith(".txt_mod.1.weight") and tensor.shape[:1] == (6 * WIDTH,) for name, tensor in weights.items()
    )
