"""Where the switch's nodes go in a prompt.

Each sits right before a node that uses a MODEL, CLIP or VAE, and so behind all LoRAs, lazy switches and nodes of ours.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import quote

from ...model_patch.host.prompt import Link, Nodes, Prompt
from .. import CATEGORY
from .vae_model import model_for_vae

INSERTED = {"MODEL": "QwenFastSwitchModel", "CLIP": "QwenFastSwitchClip", "VAE": "QwenFastSwitchVae"}
FORWARDED_INPUT = {class_name: kind.lower() for kind, class_name in INSERTED.items()}
RESULTS = {"CONDITIONING", "IMAGE", "LATENT", "VIDEO"}


class Insertion(NamedTuple):
    consumer: str
    socket: str
    class_name: str
    links: dict[str, Link]


def with_switch(nodes: Nodes, mode: str) -> Nodes:
    """`nodes` is not changed. A prompt in which no node takes a MODEL comes back as it is."""
    prompt = Prompt.of(nodes)
    if not any(prompt.input_type(node, name) == "MODEL" for node in prompt.consumers for name in prompt.links(node)):
        return nodes
    if prompt.has_cycle():  # ComfyUI would name the inserted nodes in its refusal
        return nodes
    changed = dict(nodes)
    for each in _insertions(prompt):
        node = _id_of(each)
        inputs = {name: list(link) for name, link in each.links.items()}
        changed[node] = {"class_type": each.class_name, "inputs": inputs | {"mode": mode}}
        changed[each.consumer] = _with_inputs(changed[each.consumer], {each.socket: [node, 0]})
    return changed


def without_switch(nodes: Nodes) -> Nodes:
    """A prompt that is sent again, from /history or a saved picture, has the nodes of the setting as it was."""
    prompt = Prompt.of(nodes)
    passed = {
        node: link
        for node in nodes
        if (socket := FORWARDED_INPUT.get(prompt.class_name(node))) and (link := prompt.links(node).get(socket))
    }
    if not passed:
        return nodes
    changed = {}
    for node in (node for node in nodes if node not in passed):
        links = {name: list(passed[source]) for name, source in prompt.sources(node).items() if source in passed}
        changed[node] = _with_inputs(nodes[node], links)
    return changed


def _insertions(prompt: Prompt) -> Iterator[Insertion]:
    """What leads to Qwen Speed Compare is left alone, so that its first picture is stock's."""
    compared = prompt.used_by(node for node in prompt.consumers if prompt.class_name(node) == "QwenSpeedCompare")
    for node in sorted(prompt.consumers.keys() - compared):
        for socket, link in prompt.links(node).items():
            kind = prompt.input_type(node, socket)
            if kind not in INSERTED or not _uses(prompt, node, kind) or not prompt.may_carry(link, kind):
                continue
            if prompt.category(link.node) == CATEGORY:
                continue
            if kind != "VAE":
                yield Insertion(node, socket, INSERTED[kind], {kind.lower(): link})
            elif model := model_for_vae(prompt, node):
                yield Insertion(node, socket, INSERTED[kind], {"vae": link, "used_with": model})


def _uses(prompt: Prompt, node: str, kind: str) -> bool:
    """Not so a node that only patches it and passes it on. Some samplers pass it on too, beside their result."""
    outputs = set(prompt.output_types(node))
    return prompt.category(node) != CATEGORY and (kind not in outputs or bool(outputs & RESULTS))


def _id_of(insertion: Insertion) -> str:
    """It depends only on the links. It has no colon, which the editor would read as a path into a subgraph."""
    links = (f"{quote(node, safe='')}/{slot}" for node, slot in insertion.links.values())
    return "/".join([insertion.class_name, *links])


def _with_inputs(node: dict[str, Any], inputs: dict[str, Any]) -> dict[str, Any]:
    return node | {"inputs": node.get("inputs", {}) | inputs}
