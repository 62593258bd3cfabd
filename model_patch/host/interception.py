"""Lets the first-use check see and change the calls of stock's linear layers, for the length of a `with` block."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .types import Layer


@contextmanager
def forward_hooks(layers: Iterable[Layer], before: Callable[..., Any], after: Callable[..., Any]) -> Iterator[None]:
    """They are PyTorch's forward hooks, and go around any others."""
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(before, prepend=True))
            hooks.enter_context(layer.register_forward_hook(after))
        yield


@contextmanager
def weights_hidden(network: nn.Module, layers: Iterable[Layer]) -> Iterator[None]:
    """An MLP that sees an int8 weight in its last layer multiplies by that itself, and never calls the layer."""
    hidden = set(layers)
    places = [(part, name, x) for part in network.modules() for name, x in part.named_children() if x in hidden]
    try:
        for part, name, layer in places:
            part._modules[name] = _WithoutWeight(layer)
        yield
    finally:
        for part, name, layer in places:
            part._modules[name] = layer


class _WithoutWeight(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer
        self.weight = torch.empty(0)

    def __getattr__(self, name: str) -> Any:
        """With the layer's private state, dynamic VRAM would take this for a layer to load."""
        return super().__getattr__(name) if name == "layer" or name.startswith("_") else getattr(self.layer, name)

    def forward(self, x: Tensor) -> Any:
        return self.layer(x)
