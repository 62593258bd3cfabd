"""Reads the example workflows in API format, and makes variants of them."""

import copy
import json
import zlib
from pathlib import Path
from typing import Any

from ...api_workflows.client import Json
from ..checkout import ROOT

LIGHTNING = "qwen_fast_lightning_4_steps"
EDIT = "qwen_fast_edit_2511"
COMPARISON = "qwen_fast_compare_modes"
TEXT_TO_IMAGE_21 = "qwen_fast_2_1_text_to_image"
EDIT_21 = "qwen_fast_2_1_edit"
TURBO_EDIT_21 = "qwen_fast_2_1_turbo_edit"
STOCK_NODES = {"QwenFastLoader": "UNETLoader", "QwenFastSampler": "KSampler"}
# The input that a bypassed node gives out.
PASSED_ON = {"QwenSpeedMode": "model", "QwenFastTextEncoder": "clip", "QwenFastVAE": "vae"}


def path(name: str) -> Path:
    return ROOT / "api_workflows" / f"{name}.json"


def load(name: str) -> Json:
    return dict(json.loads(path(name).read_text(encoding="utf-8")))


def node_id(workflow: Json, class_type: str) -> str:
    return next(key for key, node in workflow.items() if node["class_type"] == class_type)


def inputs_of(workflow: Json, class_type: str) -> Json:
    inputs: Json = workflow[node_id(workflow, class_type)]["inputs"]
    return inputs


def with_inputs(workflow: Json, class_type: str, **inputs: Any) -> Json:
    changed = copy.deepcopy(workflow)
    inputs_of(changed, class_type).update(inputs)
    return changed


def with_prompt(workflow: Json, text: str) -> Json:
    changed = copy.deepcopy(workflow)
    inputs = changed[prompt_node(changed)]["inputs"]
    inputs["text" if "text" in inputs else "prompt"] = text
    return changed


def prompt_node(workflow: Json) -> str:
    return next(key for key, node in workflow.items() if node.get("_meta", {}).get("title") == "Prompt")


def with_stock_nodes(workflow: Json) -> Json:
    """The same workflow without the pack: its nodes are replaced, bypassed or left out."""

    def source(value: Any) -> Any:
        if isinstance(value, list) and (passed := PASSED_ON.get(workflow[value[0]]["class_type"])):
            return source(workflow[value[0]]["inputs"][passed])
        return value

    changed = copy.deepcopy(_without(workflow, *PASSED_ON, "QwenKernelStatus"))
    for node in changed.values():
        node["class_type"] = STOCK_NODES.get(node["class_type"], node["class_type"])
        node["inputs"] = {name: source(value) for name, value in node["inputs"].items()}
    return changed


def without_lora(workflow: Json) -> Json:
    """The node then passes its MODEL on."""
    return with_inputs(workflow, "LoraLoaderModelOnly", strength_model=0)


def without_encoder(workflow: Json) -> Json:
    """Each text becomes seeded conditioning of about its length. The server needs the helper nodes."""
    changed = _without(workflow, "CLIPLoader", "QwenFastTextEncoder")
    for key, node in changed.items():
        if node["class_type"] == "CLIPTextEncode":
            text = node["inputs"]["text"]
            inputs = {"tokens": 6 + len(text.split()), "seed": zlib.crc32(text.encode())}
            changed[key] = {"class_type": "SeededConditioning", "inputs": inputs}
    return changed


def _without(workflow: Json, *class_types: str) -> Json:
    return {key: node for key, node in workflow.items() if node["class_type"] not in class_types}
