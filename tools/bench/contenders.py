"""Makes each contender's form of a workflow."""

import copy
from typing import Any

from ...api_workflows.client import Json, links
from ..server import examples
from . import graph

STOCK, COMPILE = "stock", "compile"
MODES = ("exact", "fast", "8bit")
CONTENDERS = (STOCK, *MODES, COMPILE)


def for_contender(workflow: Json, contender: str) -> Json:
    """A mode keeps the switches of the workflow's own Speed Mode."""
    flow = stock(workflow)
    if contender == COMPILE:
        for guider in graph.guiders(flow):
            _insert(flow, guider, "model", "TorchCompileModel", backend="inductor")
    elif contender != STOCK:
        own = (node["inputs"] for node in workflow.values() if node["class_type"] == "QwenSpeedMode")
        switches = {name: value for inputs in own for name, value in inputs.items() if isinstance(value, bool)}
        for guider in graph.guiders(flow):
            _insert(flow, guider, "model", "QwenSpeedMode", mode=contender, **switches)
        precision = "exact" if contender in ("exact", "off") else "fast"
        for encoder in graph.encoders(flow, negative=True):
            _insert(flow, encoder, "clip", "QwenFastTextEncoder", precision=precision)
        for consumer in [key for key, node in flow.items() if "vae" in links(node)]:
            _insert(flow, consumer, "vae", "QwenFastVAE", precision=precision)
        for sampler, guider in graph.samplers(flow).items():
            inputs = {"model": flow[guider]["inputs"]["model"], "after": [graph.decoder(flow, sampler) or sampler, 0]}
            flow[f"status of {sampler}"] = {"class_type": "QwenKernelStatus", "inputs": inputs}
    return flow


def stock(workflow: Json) -> Json:
    """Without our nodes, whatever reads their status, and TorchCompileModel."""

    def reads_status(node: Json) -> bool:
        sources = {(workflow[source]["class_type"], output) for source, output in links(node).values()}
        return bool(sources & {("QwenKernelStatus", 0), ("QwenFastSampler", 1)})

    readers = {key for key, node in workflow.items() if reads_status(node)}
    kept = [key for key in workflow if not readers & {key, *graph.ancestors(workflow, key)}]
    flow = {key: copy.deepcopy(workflow[key]) for key in kept}
    for node in flow.values():
        if node["class_type"] == "TorchCompileModel":
            node["class_type"] = "QwenSpeedMode"  # which is bypassed in the same way
    return examples.with_stock_nodes(flow)


def _insert(flow: Json, consumer: str, name: str, class_type: str, **inputs: Any) -> None:
    """Consumers of one output share the new node."""
    source, output = flow[consumer]["inputs"][name]
    key = f"{name} of {source}.{output}"
    flow[key] = {"class_type": class_type, "inputs": {name: [source, output], **inputs}}
    flow[consumer]["inputs"][name] = [key, 0]
