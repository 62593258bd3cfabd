"""Which run made a latent.

The latent cannot tell: it is copied, its extra keys outlive later samplers, and mode exact has stock's bytes. So each
run is recorded under its node's signature, which a cached node shares with the one that ran.
"""

import json
from enum import Enum, auto
from typing import Any

from ..host.prompt import Prompt, caller, tell_client
from ..host.types import Patcher
from ..settings import KEY

Status = dict[str, Any]
EVENT = f"{KEY}.run"
ORIGIN = f"{KEY}_origin"
KEPT = 10_000  # as many as ComfyUI's history has prompts
GIVE_A_MODE = {"QwenFastLoader", "QwenSpeedMode"}
ANY_TYPE = {"*", "COMFY_MATCHTYPE_V3"}
MODEL_FREE = {"BOOLEAN", "COMBO", "FLOAT", "IMAGE", "INT", "MASK", "STRING", "VAE"}  # types that bring no model along

_runs: dict[tuple[str, int], str] = {}  # as JSON, the least recently used first


class Unrecorded(Enum):
    """A sampler in which Qwen Fast had no part."""

    STOCK = auto()
    NOT_SAMPLED = auto()


class UntoldError(Exception):
    """Why it cannot be told which sampler made a latent."""


def sign(model: Patcher) -> None:
    """Marks the running node as the one that gave this MODEL its mode."""
    here = caller()
    model.set_attachments(ORIGIN, here and here.prompt.signature(here.node))


def record(model: Patcher, status: Status) -> None:
    """Files a run under the running node. The editor is told too, as Speed Mode has long since returned."""
    if (here := caller()) is None:
        return
    prompt = here.prompt
    for node in prompt.with_parents(here.node):
        _keep((prompt.signature(node), here.item), json.dumps(status))
    for node in prompt.upstream(here.node):
        if prompt.class_name(node) == "QwenSpeedMode" and prompt.signature(node) == model.get_attachment(ORIGIN):
            tell_client(EVENT, {"prompt_id": prompt.id, "node": node, "status": status | {"source": "this run"}})


def run_behind(latent_input: str) -> Status | Unrecorded:
    """Follows an input of the running node back to the nearest sampler."""
    if (here := caller()) is None:
        raise UntoldError("this ComfyUI does not say which node is running")
    prompt, node = here.prompt, here.prompt.sources(here.node).get(latent_input)
    while node is not None:
        if found := _recorded(prompt.signature(node), here.item):
            return found
        if _is_sampler(prompt, node):
            return _unrecorded(prompt, node)
        node = _latent_source(prompt, node)
    raise UntoldError("no sampler leads to the latent")


def _keep(key: tuple[str, int], status: str) -> None:
    _runs.pop(key, None)
    _runs[key] = status
    if len(_runs) > KEPT:
        del _runs[next(iter(_runs))]


def _recorded(signature: str, index: int) -> Status | None:
    key = (signature, index if (signature, 1) in _runs else 0)  # a single latent serves each item of another list
    if key not in _runs:
        return None
    _keep(key, _runs[key])
    return dict(json.loads(_runs[key]))


def _is_sampler(prompt: Prompt, node: str) -> bool:
    required = set(prompt.declared_types(node, "required").values())
    return "GUIDER" in required or required >= {"MODEL", "CONDITIONING"}


def _unrecorded(prompt: Prompt, sampler: str) -> Unrecorded:
    """With no step to take, ComfyUI returns before any wrapper of ours is called. Links can hide that from us."""
    inputs = prompt.inputs(prompt.sources(sampler).get("sigmas", sampler))
    first, *ends = (inputs.get(name) for name in ("start_at_step", "steps", "end_at_step"))
    starts_late = isinstance(first, int) and any(isinstance(end, int) and first >= end for end in ends)
    if starts_late or inputs.get("denoise") == 0:
        return Unrecorded.NOT_SAMPLED
    if _has_a_mode(prompt, sampler):
        raise UntoldError("its sampler left no record, and may have had no step to take")
    return Unrecorded.STOCK


def _has_a_mode(prompt: Prompt, node: str) -> bool:
    types = prompt.declared_types(node, "required")
    models = (source for name, source in prompt.sources(node).items() if types.get(name) in ("MODEL", "GUIDER"))
    return prompt.class_name(node) in GIVE_A_MODE or any(_has_a_mode(prompt, source) for source in models)


def _latent_source(prompt: Prompt, node: str) -> str | None:
    """Where a node that cannot have sampled got its latent."""
    types = prompt.declared_types(node, "required") | prompt.declared_types(node, "optional")
    links = {name: types.get(name, "*") for name in prompt.sources(node)}
    if set(links.values()) - MODEL_FREE - ANY_TYPE - {"LATENT"}:
        raise UntoldError(f"the node {prompt.class_name(node)} may have sampled in a way of its own")
    sources = {source for name, source in prompt.sources(node).items() if links[name] not in MODEL_FREE}
    if len(sources) > 1:
        raise UntoldError(f"the node {prompt.class_name(node)} takes several latents")
    return next(iter(sources), None)
