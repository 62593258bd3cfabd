"""Which model a node's VAE works for.

A VAE cannot tell: Wan's has the same layers as Qwen-Image's, and other models use Qwen-Image's very file.
"""

from collections.abc import Callable, Iterable

from ...model_patch.host.prompt import ANY_TYPE, Link, Prompt


def model_for_vae(prompt: Prompt, node: str, live: set[str]) -> Link | None:
    """The node's own model, or that of the samplers before it, or else after it. None unless they all share one."""

    def latents_before(later: str) -> Iterable[str]:
        sources = prompt.sources(later).items()
        return (source for name, source in sources if prompt.input_type(later, name) in {"LATENT", *ANY_TYPE})

    def nodes_after(earlier: str) -> Iterable[str]:
        return (later for later in live if earlier in prompt.sources(later).values())

    models = _nearest_models(prompt, node, latents_before) or _nearest_models(prompt, node, nodes_after)
    origins = {_origin(prompt, model, frozenset()) for model in models}
    if len(origins) != 1:
        return None
    (origin,) = origins
    # A model that waits for some VAE may wait for this one.
    waits = any(_links_of(prompt, each, "VAE") for each in {origin.node, *prompt.upstream(origin.node)})
    return None if waits else origin


def _nearest_models(prompt: Prompt, start: str, neighbours: Callable[[str], Iterable[str]]) -> set[Link]:
    models, seen, waiting = set[Link](), {start}, [start]
    while waiting:
        node = waiting.pop()
        takers = [node, *(guider.node for guider in _links_of(prompt, node, "GUIDER"))]
        if taken := {model for taker in takers for model in _links_of(prompt, taker, "MODEL")}:
            models |= taken
        else:
            new = set(neighbours(node)) - seen
            seen |= new
            waiting += new
    return models


def _origin(prompt: Prompt, model: Link, behind: frozenset[str]) -> Link:
    """Its loader, so that a changed LoRA encodes no picture again. Of several loaders, the node that joins them."""
    earlier = {
        _origin(prompt, link, behind | {model.node})
        for link in _links_of(prompt, model.node, "MODEL", *ANY_TYPE)
        if prompt.may_carry(link, "MODEL") and link.node not in behind
    }
    return earlier.pop() if len(earlier) == 1 else model


def _links_of(prompt: Prompt, node: str, *types: str) -> list[Link]:
    return [link for name, link in prompt.links(node).items() if prompt.input_type(node, name) in types]
