"""Encodes with small seeded text encoders through ComfyUI's own nodes."""

import functools

import comfy.sd
import nodes
import torch
from comfy_extras.nodes_qwen import TextEncodeQwenImageEditPlus
from kernel_cases import INTERPRETED

from qwen_fast.model_patch.text_encoder.report import KEY
from qwen_fast.nodes.text_encoder import QwenFastTextEncoder
from qwen_fast.tools.seeded.qwen3_vl import FULL, load_qwen3_vl, qwen3_vl_weights
from qwen_fast.tools.seeded.text_encoder import Size, encoder_weights, load_text_encoder

HALF = torch.float16 if INTERPRETED else torch.bfloat16  # the interpreter cannot round to bf16
NARROW = Size(layers=2, heads=2, key_heads=1, hidden=256, vision_blocks=2, vision_heads=2, vision_hidden=128)
WIDE = Size(layers=2, vision_blocks=2)
NARROW3, WIDE3 = NARROW._replace(layers=3), FULL._replace(layers=3, vision_blocks=2)
PROMPT = "A red fox reads a newspaper on a bench, and the headline says 'SNOW'."


@functools.cache
def weights(size=NARROW, fp8=True, dtype=HALF):
    return encoder_weights(size, fp8, dtype)


def clip(size=NARROW, fp8=True, dtype=HALF):
    return load_text_encoder(weights(size, fp8, dtype), size)


@functools.cache
def weights3(size=NARROW3, format="int8_convrot"):
    return qwen3_vl_weights(size, format, HALF)


def clip3(size=NARROW3, format="int8_convrot", family=None):
    """Qwen3-VL, the encoder of Qwen-Image 2.1."""
    return load_qwen3_vl(weights3(size, format), size, family)


def ours(source, precision="fast"):
    clone = QwenFastTextEncoder.execute(source, precision)[0]
    assert clone is not source
    return clone


def picture(seed=0, height=84, width=140):
    """By default it has one wide window and one narrow."""
    return torch.rand(1, height, width, 3, generator=torch.Generator().manual_seed(seed))


def conditioning(source, text=PROMPT):
    return nodes.CLIPTextEncode().encode(source, text)[0]


def encode(source, text=PROMPT, pictures=()):
    """The values, and our report if there is one. The pictures keep their size, which an edit's node would change."""
    more = len(pictures) - 1 if hasattr(source.cond_stage_model, "qwen25_7b") else 0  # its template has room for one
    places = "<|vision_start|><|image_pad|><|vision_end|>" * more
    [(values, extra)] = source.encode_from_tokens_scheduled(source.tokenize(places + text, images=list(pictures)))
    return values, extra.get(KEY)


def edit(source, text, *pictures):
    [(values, extra)] = TextEncodeQwenImageEditPlus.execute(source, text, None, *pictures)[0]
    return values, extra.get(KEY)


def with_lora(source, seed=0, load=comfy.sd.load_lora_for_models):
    """On every linear layer of both towers' blocks. It changes each weight by about a fifth."""
    generator, lora = torch.Generator().manual_seed(seed), {}
    for name, layer in source.cond_stage_model.named_modules():
        if hasattr(layer, "in_features") and "merger" not in name and "lm_head" not in name:
            down = torch.randn(8, layer.in_features, generator=generator) * layer.in_features**-0.5
            lora[f"text_encoders.{name}.lora_down.weight"] = down
            lora[f"text_encoders.{name}.lora_up.weight"] = torch.randn(layer.out_features, 8, generator=generator) / 14
    return load(None, source, lora, 0.0, 1.0)[1]


def network(source):
    return next(source.cond_stage_model.children()).transformer
