"""Reads what each official Qwen-Image template does between its model loader and its sampler."""

import importlib.util
import json
from pathlib import Path
from typing import NamedTuple

from template_graph import Graph

PACKAGE = importlib.util.find_spec("comfyui_workflow_templates_json")
FORMATS = {"int8_convrot": "int8_convrot", "fp8mixed": "fp8_mixed", "fp8_e4m3fn": "fp8"}  # by the file's name
TEXT_SOURCES = ("CLIPTextEncode", "ConditioningLoader", "TextEncodeQwenImageEdit", "TextEncodeQwenImageEditPlus")


class Step(NamedTuple):
    node: str
    inputs: dict


class Chain(NamedTuple):
    """All that a run needs. File names are left out, so that templates which differ only in those are equal."""

    model: dict  # for the seeded model
    patches: list[Step]
    references: int
    conditioning: list[Step]
    frames: int
    noise_mask: bool
    sampler: Step


def templates():
    """Each template's chains, as saved and with its options on. Qwen-Image 2.1's are an empty list."""
    found = {}
    for path in sorted(Path(PACKAGE.origin).parent.glob("templates/*.json")) if PACKAGE else ():
        source = path.read_text(encoding="utf-8")
        if "qwen_image" not in source or "nodes" not in (data := json.loads(source)):
            continue
        for node in (node for options_on in (False, True) for node in Graph(data, options_on).walk()):
            if node.type not in ("KSampler", "SamplerCustomAdvanced") or node.bypassed:
                continue
            *patches, loader = _upstream(node.source("guider") or node, "model")
            file = loader.value("unet_name").lower() if loader.type == "UNETLoader" else ""
            if file.startswith(("qwen_image", "firered")):  # FireRed is a fine-tuned Qwen-Image-Edit
                chains = found.setdefault(path.stem, [])
                if "2.1" not in file and (chain := _chain(node, patches, file, loader)) not in chains:
                    chains.append(chain)
    return found


def _upstream(node, *names):
    """The nodes that feed one another through inputs of these names, nearest first."""
    while node := next(filter(None, map(node.source, names)), None):
        yield node


def _chain(sampler, patches, file, loader):
    model = {
        "format": next((format for mark, format in FORMATS.items() if mark in file), "bf16"),
        "weight_dtype": loader.value("weight_dtype"),
        "layered": "layered" in file,
        "default_ref_method": "index_timestep_zero" if "2511" in file else None,
    }
    *changes, encoder = _upstream(sampler.source("guider") or sampler, "positive", "conditioning")
    assert encoder.type in TEXT_SOURCES, encoder.type
    images = [encoder.source(name) for name in ("image", "image1", "image2", "image3")] if encoder.source("vae") else []
    references = sum(map(bool, images)) + sum(node.type == "ReferenceLatent" for node in changes)
    latent = sampler.source("latent_image")
    return Chain(
        model,
        [_step(node) for node in reversed(patches)],
        references,
        [_step(node) for node in reversed(changes) if node.type != "ReferenceLatent"],
        latent.value("layers") + 1 if latent.type == "EmptyQwenImageLayeredLatentImage" else 1,
        latent.type == "SetLatentNoiseMask",
        _sampler(sampler),
    )


def _step(node):
    # Sliders save values such as 3.1000000000000005.
    inputs = {name: round(x, 6) if isinstance(x, float) else x for name, x in node.values().items()}
    inputs.pop("lora_name", None)
    if control := node.source("control_net"):
        file = control.value("control_net_name").lower()
        inputs["control_net"] = "Fun" if "fun" in file else "InstantX inpainting" if "inpaint" in file else "InstantX"
    return Step(node.type, inputs)


def _sampler(node):
    if node.type == "KSampler":
        return Step(node.type, {name: node.value(name) for name in ("cfg", "sampler_name", "scheduler", "denoise")})
    assert node.source("guider").type == "BasicGuider"
    inputs = node.source("sampler").values() | node.source("sigmas").values()
    return Step(node.type, inputs | {"noise": node.source("noise").type})
