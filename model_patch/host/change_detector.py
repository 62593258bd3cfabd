"""Notices what changes in the blocks within a run, such as for one pass or a range of steps."""

from typing import cast

from torch import nn

from .modules import has_hooks, has_hooks_or_forward
from .types import Layer, Transformer

SETTINGS = ("eps", "approximate", "p", "heads")  # of the parts whose work our block does itself


class ChangeDetector:
    """It looks before every forward, at two thousand modules, so each look is a flat list that compares quickly."""

    def __init__(self, network: Transformer) -> None:
        self._network = network
        self._scan()

    def changed(self) -> bool:
        if self._children == [parent._modules for parent in self._parents] and self._seen == self._snapshot():
            return False
        self._scan()
        return True

    def _scan(self) -> None:
        self._modules: list[nn.Module] = list(self._network.transformer_blocks)
        for module in self._modules:
            if module._modules:
                self._modules += [inner for inner in module._modules.values() if inner is not None]
        self._parents = [self._network, self._network.transformer_blocks, *(m for m in self._modules if m._modules)]
        self._children = [dict(parent._modules) for parent in self._parents]
        self._settings = [(own, name) for own in map(vars, self._modules) for name in SETTINGS if name in own]
        self._with_functions = [cast(Layer, module) for module in self._modules if hasattr(module, "bias_function")]
        self._classes = list({type(module) for module in self._modules})
        self._seen = self._snapshot()

    def _snapshot(self) -> tuple[object, ...]:
        return (
            [(module, has_hooks(module), module.forward) for module in filter(has_hooks_or_forward, self._modules)],
            [own.get(name) for own, name in self._settings],
            [(*layer.weight_function, *layer.bias_function) for layer in self._with_functions],
            list(map(type, self._modules)),
            [cls.forward for cls in self._classes],
        )
