"""Joins the running prompt. ComfyUI makes these objects anew for each, so nothing here outlasts it."""

import functools
from collections.abc import Callable
from typing import Any

from comfy_execution.progress import ProgressHandler, add_progress_handler, get_progress_state

from ..settings import KEY
from .prompt import Nodes, Prompt, RunningNode


class _AfterOutputs(ProgressHandler):  # type: ignore[misc]
    def __init__(self, graph: Any, call: Callable[[RunningNode], None]) -> None:
        super().__init__(KEY)
        self._graph, self._call = graph, call

    def finish_handler(self, node_id: str, state: Any, prompt_id: str) -> None:
        prompt = Prompt(prompt_id, self._graph)
        if prompt.is_output(node_id):
            self._call(RunningNode(prompt, node_id, 0))


def hook_prompt(shown: Callable[[Nodes], Nodes], after_output: Callable[[RunningNode], None]) -> None:
    """Nodes that ask for the prompt, as those that save do, get `shown` of it. Only the first call counts.

    `after_output` follows each output node, cached or not. ComfyUI's worker would not survive an error in it.
    """
    registry = get_progress_state()
    if KEY not in registry.handlers:
        graph = registry.dynprompt
        add_progress_handler(_AfterOutputs(graph, after_output))
        graph.get_original_prompt = functools.cache(functools.partial(shown, graph.get_original_prompt()))
