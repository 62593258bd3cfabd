"""Notices what changes in the blocks within a run, such as for one pass or a range of steps."""

from typing import cast

from torch import nn

from .modules import is_touched, is_watched
from .types import Layer, Transformer

SETTINGS = ("eps", "approximate", "p", "heads")  # of the parts whose work our block does itself


class Interference:
    """It looks before every forward, at two thousand modules, so each look is a flat list that compares quickly."""

    def __init__(self, network: Transformer) -> None:
        self._network = network
        self._survey()

    def changed(self) -> bool:
        if self._children == [parent._modules for parent in self._parents] and self._seen == self._look():
            return False
        self._survey()
        return True

    def _survey(self) -> None:
        self._modules: list[nn.Module] = list(self._network.transformer_blocks)
        for module in self._modules:
            if module._modules:
                self._modules += [inner for inner in module._modules.values() if inner is not None]
        self._parents = [self._network, self._network.transformer_blocks, *(m for m in self._modules if m._modules)]
        self._children = [dict(parent._modules) for parent in self._parents]
        self._settings = [(own, name) for own in map(vars, self._modules) for name in SETTINGS if name in own]
        self._with_functions = [cast(Layer, module) for module in self._modules if hasattr(module, "bias_function")]
        self._classes = list({type(module) for module in self._modules})
        self._seen = self._look()

    def _look(self) -> tuple[object, ...]:
        return (
            [(module, is_watched(module), module.forward) for module in filter(is_touched, self._modules)],
            [own.get(name) for own, name in self._settings],
            [(*layer.weight_function, *layer.bias_function) for layer in self._with_functions],
            list(map(type, self._modules)),
            [cls.forward for cls in self._classes],
        )
