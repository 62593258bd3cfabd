"""Which model a node's VAE works for.

A VAE cannot tell: Wan's has the same layers as Qwen-Image's, and other models use Qwen-Image's very file.
"""

from collections.abc import Callable, Iterable

from ...model_patch.host.prompt import ANY_TYPE, Link, Prompt, reachable


def model_for_vae(prompt: Prompt, node: str) -> Link | None:
    """The node's own model, or that of the samplers before it, or else after it. None unless they all share one."""

    def latents_before(later: str) -> list[str]:
        return [link.node for link in _links_of(prompt, later, "LATENT", *ANY_TYPE)]

    models = _nearest_models(prompt, node, latents_before) or _nearest_models(
        prompt, node, prompt.consumers.__getitem__
    )
    origins = {_origin(prompt, model) for model in models}
    if len(origins) != 1:
        return None
    (origin,) = origins
    # A model that waits for some VAE may wait for this one.
    waits = any(_links_of(prompt, each, "VAE") for each in {origin.node, *prompt.upstream(origin.node)})
    return None if waits or _is_needed_without(prompt, node, origin.node) else origin


def _is_needed_without(prompt: Prompt, node: str, model: str) -> bool:
    """An output that does without the model must not come to load it, or to fail with it."""
    for output in prompt.outputs():
        for needed in ({output, *prompt.upstream(output)}, prompt.used_by([output])):
            if node in needed and model not in needed:
                return True
    return False


def _nearest_models(prompt: Prompt, start: str, neighbours: Callable[[str], Iterable[str]]) -> set[Link]:
    def models_of(node: str) -> list[Link]:
        takers = [node, *(guider.node for guider in _links_of(prompt, node, "GUIDER"))]
        return [model for taker in takers for model in _links_of(prompt, taker, "MODEL")]

    nodes = reachable([start], lambda node: () if models_of(node) else neighbours(node))
    return {model for node in nodes for model in models_of(node)}


def _origin(prompt: Prompt, model: Link) -> Link:
    """Its loader, so that a changed LoRA encodes no picture again. Of several, a lazy switch may run only one."""

    def models_before(later: Link) -> list[Link]:
        return [link for link in _links_of(prompt, later.node, "MODEL", *ANY_TYPE) if prompt.may_carry(link, "MODEL")]

    loaders = [link for link in reachable([model], models_before) if not models_before(link)]
    return loaders[0] if len(loaders) == 1 else model


def _links_of(prompt: Prompt, node: str, *types: str) -> list[Link]:
    return [link for name, link in prompt.links(node).items() if prompt.input_type(node, name) in types]
