"""Varies a workflow as a user does between prompts. One number decides the text, the pictures and the seed."""

import copy
import random

from ...api_workflows.client import IMAGE_LOADERS, Json
from . import graph

# Each is one token, so each number gives a text of another length.
WORDS = ("soft", "warm", "calm", "clear", "bright", "sharp", "rich", "natural", "quiet", "fine", "deep", "fresh")
SEEDS = ("seed", "noise_seed")
SIDES = ("width", "height", "resolution")


def numbered(workflow: Json, number: int) -> Json:
    """New words go in front of each positive text. A negative one stays, as it does in daily use."""
    flow = copy.deepcopy(workflow)
    style = f"Style: {' '.join(random.Random(number).choices(WORDS, k=1 + number))}."
    for key in graph.encoders(flow, negative=False):
        inputs, name = flow[key]["inputs"], graph.text_input(flow[key])
        if isinstance(inputs[name], list):
            parts = {"string_a": style, "string_b": inputs[name], "delimiter": " "}
            flow[f"text of {key}"] = {"class_type": "StringConcatenate", "inputs": parts}
            inputs[name] = [f"text of {key}", 0]
        else:
            inputs[name] = f"{style} {inputs[name]}"
    for index, key in enumerate(pictures(flow)):
        flow[key]["inputs"]["image"] = picture_name(number, index)
    for node in flow.values():
        for name in node["inputs"].keys() & SEEDS:
            own = node["inputs"][name]
            node["inputs"][name] = (own if isinstance(own, int) else 0) % 2**31 + number
    return flow


def picture_name(number: int, index: int) -> str:
    return f"picture_{number}_{index}.png"


def pictures(workflow: Json) -> dict[str, str]:
    """The file name in each Load Image node."""
    loaders = {key: node for key, node in workflow.items() if node["class_type"] in IMAGE_LOADERS}
    return {key: str(node["inputs"].get("image")) for key, node in loaders.items()}


def resized(workflow: Json, side: int) -> Json:
    return with_values(workflow, **dict.fromkeys(SIDES, side))


def with_values(workflow: Json, **values: float) -> Json:
    """In every node that has a number in an input of such a name."""
    flow = copy.deepcopy(workflow)
    for node in flow.values():
        inputs = node["inputs"]
        inputs |= {name: value for name, value in values.items() if type(inputs.get(name)) in (int, float)}
    return flow
