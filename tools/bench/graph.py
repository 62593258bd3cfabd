"""Reads a workflow in API format, and finds its samplers and encode nodes by their inputs."""

from collections.abc import Iterator
from pathlib import Path

from ...api_workflows.client import Json, links, read_workflow, upstream
from ..host import ToolError

TEXT_INPUTS = ("text", "prompt")


def read(path: Path) -> Json:
    workflow = read_workflow(path)
    if any(key in ancestors(workflow, key) for key in workflow):
        raise ToolError(f"The links of {path} form a loop.")
    return workflow


def ancestors(workflow: Json, key: str) -> set[str]:
    return set(upstream(workflow, [source for source, _ in links(workflow[key]).values()], lambda _: True))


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
