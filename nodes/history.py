"""All that the editor shows of a workflow, from its prompts in ComfyUI's history and the records of their runs."""

import re
from collections.abc import Iterator
from typing import Any

from ..model_patch.host.prompt import Nodes, Prompt
from ..model_patch.report import records, speed_mode
from . import compare, report
from .switch.rewrite import without_switch

Entry = dict[str, Any]  # of /history
LOOK_BACK = 10  # prompts, for a node that has no report in the latest
ARRIVING = 8  # prompts that may be in validation, and so in no queue yet
QWEN_IMAGE = re.compile(r"qwen[-_ ]?image", re.IGNORECASE)

_prompts: dict[str, Nodes] = {}


def needs_keeping(nodes: Nodes) -> bool:
    return any(node["class_type"] == "QwenSpeedMode" for node in nodes.values())


def keep(prompt_id: str, nodes: Nodes) -> None:
    """ComfyUI writes fingerprints, which signatures need, into this very object. Its history has an earlier copy."""
    _prompts[prompt_id] = nodes


def forget_dropped(queue: Any) -> None:
    """A prompt can hold whole pictures, so none is kept that ComfyUI has refused, or cleared from its history."""
    if older := list(_prompts)[:-ARRIVING]:
        queued = {item[1] for items in queue.get_current_queue_volatile() for item in items}
        for prompt_id in set(older) - queued - queue.get_history(map_function=bool).keys():
            del _prompts[prompt_id]


def reports(queue: Any, prompt_ids: list[str]) -> dict[str, Any]:
    """The prompts are one workflow's, with the latest last."""
    entries = [entry for each in prompt_ids for entry in queue.get_history(each, map_function=dict).values()]
    nodes = {
        node: {"type": entry["prompt"][2][node]["class_type"], "report": shown, "earlier": entry is not entries[-1]}
        for entry in entries[-LOOK_BACK:]
        for node, shown in _by_node(entry)
    }
    latest = entries[-1] if entries else None
    return {
        "nodes": nodes,
        "switch": _of_switch(latest) if latest else [],
        "ran_on_stock": latest is not None and _ran_on_stock(latest),
    }


def as_sent(entry: Entry) -> Entry:
    """With the prompt as its client knows it, and the switch's statuses in the outputs that they led to."""
    number, prompt_id, nodes, *rest = entry["prompt"]
    outputs = dict(entry["outputs"])
    for node, statuses in records.switched_in(prompt_id).items():
        outputs[node] = dict(outputs.get(node, {}))
        outputs[node].setdefault(report.UI_KEY, statuses)
    return entry | {"prompt": [number, prompt_id, without_switch(nodes), *rest], "outputs": outputs}


def _by_node(entry: Entry) -> Iterator[tuple[str, dict[str, Any]]]:
    _, prompt_id, nodes, *_ = entry["prompt"]
    for node, output in entry["outputs"].items():
        if node in nodes and (shown := output.get(report.UI_KEY) or output.get(compare.UI_KEY)):
            yield node, shown[0]
    for node, run in records.runs_in(prompt_id).items():  # one that stopped has no output
        if run.stopped and node in nodes and nodes[node]["class_type"] == "QwenFastSampler":
            yield node, run.status
    if kept := _prompts.get(prompt_id):
        cached = dict(entry["status"]["messages"]).get("execution_cached", {}).get("nodes", ())
        reached = entry["prompt"][4] if entry["status"]["completed"] else cached
        yield from speed_mode.statuses(Prompt.of(kept, prompt_id), reached, entry["status"]["completed"]).items()


def _of_switch(entry: Entry) -> list[dict[str, Any]]:
    """By sampler. One that stopped has led to no output."""
    prompt_id = entry["prompt"][1]
    statuses = {node: run.status for node, run in records.runs_in(prompt_id).items() if run.by_switch}
    statuses |= {status["node"]: status for found in records.switched_in(prompt_id).values() for status in found}
    return list(statuses.values())


def _ran_on_stock(entry: Entry) -> bool:
    """Stock leaves no record, so this goes by names. It only decides when the switch is offered."""
    prompt = Prompt.of(entry["prompt"][2])
    ran = prompt.used_by(entry["prompt"][4]) if entry["status"]["completed"] else set()
    if any(prompt.class_name(node).startswith(("QwenFast", "QwenSpeed")) for node in ran):
        return False
    loaders = (node for node in ran if {"MODEL", "CLIP"} & set(prompt.output_types(node)))
    names = (value for node in loaders for value in prompt.inputs(node).values() if isinstance(value, str))
    return any(map(QWEN_IMAGE.search, names)) and any(records.is_sampler(prompt, node) for node in ran)
