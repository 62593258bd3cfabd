"""Reads a workflow in API format, and finds its samplers and encode nodes by their inputs."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...host import ToolError
from ...server.examples import Json

TEXT_INPUTS = ("text", "prompt")


def read(path: Path) -> Json:
    if not path.is_file():
        raise ToolError(f"There is no file {path}.")
    try:
        content = json.loads(path.read_bytes())  # from bytes, a BOM and UTF-16 are understood
    except ValueError as error:
        raise ToolError(f"{path} is not valid JSON: {error}") from None
    if isinstance(content, dict) and isinstance(content.get("nodes"), list):
        raise ToolError(f"{path} is in the editor's format. Open it in ComfyUI, and choose File > Export (API).")
    if isinstance(content, dict) and _is_workflow(content.get("prompt")):  # the body of a request to /prompt
        content = content["prompt"]
    if not _is_workflow(content):
        raise ToolError(f"{path} is not a workflow in API format, in which each node has a class_type and inputs.")
    for key, node in content.items():
        for name, link in links(node).items():
            if list(map(type, link)) != [str, int] or link[0] not in content:
                raise ToolError(f"In {path}, the input {name} of node {key} is {link}, which leads to no node.")
    if any(key in ancestors(content, key) for key in content):
        raise ToolError(f"The links of {path} form a loop.")
    return dict(content)


def links(node: Json) -> dict[str, list[Any]]:
    return {name: value for name, value in node["inputs"].items() if isinstance(value, list)}


def ancestors(workflow: Json, key: str) -> set[str]:
    found: set[str] = set()
    waiting = [key]
    while waiting:
        new = {source for source, _ in links(workflow[waiting.pop()]).values()} - found
        found |= new
        waiting += new
    return found


def guiders(workflow: Json) -> list[str]:
    """The nodes at which a MODEL meets its conditioning: samplers such as KSampler, and guiders."""
    conditions = {"positive", "conditioning", "cond1"}
    return [key for key, node in workflow.items() if "model" in links(node) and conditions & links(node).keys()]


def samplers(workflow: Json) -> dict[str, str]:
    """Each sampler whose latent is used, with its guider, which may be the sampler itself."""
    used = {source for node in workflow.values() for source, _ in links(node).values()}
    found = {}
    for key, node in workflow.items():
        if key in used and "latent_image" in links(node) and node["class_type"] != "QwenSpeedCompare":
            guider = links(node).get("guider", [key])[0]
            if guider in guiders(workflow):
                found[key] = guider
    return found


def encoders(workflow: Json, negative: bool) -> list[str]:
    """The encode nodes that make a guider's positive conditioning, and if asked its negative one."""

    def behind(key: str) -> Iterator[str]:
        node = workflow[key]
        if "clip" in links(node) and text_input(node):
            yield key
            return
        for name, (source, _) in links(node).items():
            if name not in ("model", "latent_image") and (negative or name != "negative"):
                yield from behind(source)

    return list(dict.fromkeys(key for guider in guiders(workflow) for key in behind(guider)))


def decoder(workflow: Json, sampler: str) -> str | None:
    """The node that decodes this sampler's latent as it is, if its image is used."""
    used = {source for node in workflow.values() for source, _ in links(node).values()}
    decoders = (key for key, node in workflow.items() if node["class_type"] in ("VAEDecode", "VAEDecodeTiled"))
    return next((key for key in decoders if key in used and workflow[key]["inputs"]["samples"][0] == sampler), None)


def text_input(node: Json) -> str | None:
    return next((name for name in TEXT_INPUTS if name in node["inputs"]), None)


def _is_workflow(content: object) -> bool:
    def is_node(node: object) -> bool:
        return isinstance(node, dict) and [type(node.get("class_type")), type(node.get("inputs"))] == [str, dict]

    return isinstance(content, dict) and bool(content) and all(map(is_node, content.values()))
