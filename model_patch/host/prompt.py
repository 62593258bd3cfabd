"""The prompt that ComfyUI is running, and the node in it that has called us."""

import graphlib
import hashlib
import json
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple


class Prompt:
    def __init__(self, prompt_id: str, graph: Any) -> None:
        """`graph` is ComfyUI's DynamicPrompt, which also has the nodes that others have expanded into."""
        self.id, self._graph = prompt_id, graph
        self._signatures: dict[str, str] = {}

    def nodes(self) -> set[str]:
        return set(self._graph.all_node_ids())

    def class_name(self, node: str) -> str:
        return str(self._graph.get_node(node)["class_type"])

    def inputs(self, node: str) -> dict[str, Any]:
        return dict(self._graph.get_node(node)["inputs"])

    def sources(self, node: str) -> dict[str, str]:
        """The node behind each linked input."""
        return {name: value[0] for name, value in self.inputs(node).items() if self._is_link(value)}

    def declared_types(self, node: str, kind: str) -> dict[str, str]:
        """The types of the inputs that are `required` or `optional`."""
        node_class = sys.modules["nodes"].NODE_CLASS_MAPPINGS[self.class_name(node)]
        types = {name: declared[0] for name, declared in node_class.INPUT_TYPES().get(kind, {}).items()}
        return {name: str(type) if isinstance(type, str) else "COMBO" for name, type in types.items()}

    def signature(self, node: str) -> str:
        """Equal wherever ComfyUI's cache would give one node another's result. So the nodes' ids are no part of it."""
        if node not in self._signatures:
            graph = {each: self.sources(each).values() for each in {node, *self.upstream(node)}}
            for each in graphlib.TopologicalSorter(graph).static_order():
                self._signatures[each] = self._digest(each)
        return self._signatures[node]

    def upstream(self, node: str) -> set[str]:
        found, waiting = set[str](), [node]
        while waiting:
            new = set(self.sources(waiting.pop()).values()) - found
            found |= new
            waiting += new
        return found

    def with_parents(self, node: str | None) -> Iterator[str]:
        """The node, and those that expanded into it."""
        while node is not None:
            yield node
            node = self._graph.get_parent_node_id(node)

    def _digest(self, node: str) -> str:
        inputs = self.inputs(node)
        inputs |= {name: [self._signatures[source], inputs[name][1]] for name, source in self.sources(node).items()}
        facts = [self.class_name(node), self._graph.get_node(node).get("is_changed"), sorted(inputs.items())]
        text = json.dumps(facts, default=lambda value: type(value).__name__, skipkeys=True, sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()

    def _is_link(self, value: Any) -> bool:
        is_pair = isinstance(value, list) and len(value) == 2
        return is_pair and isinstance(value[0], str) and bool(self._graph.has_node(value[0]))


class Caller(NamedTuple):
    prompt: Prompt
    node: str
    item: int  # a node runs once for each item of a list


def caller() -> Caller | None:
    """None outside a prompt, and in a ComfyUI that does not say which node runs."""
    try:
        from comfy_execution.progress import get_progress_state
        from comfy_execution.utils import get_executing_context

        context, graph = get_executing_context(), get_progress_state().dynprompt
        if context is None or not graph.has_node(context.node_id):
            return None
        return Caller(Prompt(context.prompt_id, graph), context.node_id, context.list_index or 0)
    except (ImportError, AttributeError):
        return None


def uses_only_fast_vaes() -> bool:
    """Whether the running prompt has a VAE, and each node takes its own straight from Qwen Fast VAE, in `fast`.

    The prompt is asked, since that node may not have run by the time of sampling.
    """
    if (here := caller()) is None:
        return False
    prompt = here.prompt
    ours = {node for node in prompt.nodes() if prompt.class_name(node) == "QwenFastVAE"}
    fast = {node for node in ours if prompt.inputs(node).get("precision", "fast") == "fast"}
    taken = {prompt.sources(node).get("vae") for node in prompt.nodes() - ours} - {None}
    return bool(taken) and taken <= fast


def tell_client(event: str, message: dict[str, Any]) -> None:
    """Over the websocket of whoever queued the running prompt, if they have one."""
    server = getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)
    if server is not None and server.client_id is not None:
        server.send_sync(event, message, server.client_id)
