"""Takes plain LoRAs out of ComfyUI's loading, so that the weights on the card never depend on them.

Clones share their modules, and ComfyUI tells what is baked into those by `patches_uuid` alone. So no MODEL's patches
are ever edited. A long-lived clone without the LoRAs is loaded instead, and its uuid depends only on what remains.
"""

import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor

from . import gguf, overrides
from .cloning import instance_overrides
from .layers import LoraWeightFunction
from .memory import loaded_patchers
from .modules import has_hooks_or_forward, is_unmodified, layer_at
from .patchers import PREFIX, is_patched_mid_run, is_placed_by_another_pack, lineage, network, swapped_prefixes
from .sampling import on_detach
from .types import Guider, Layer, Patcher

KEPT_CLONES = 2


class Term(NamedTuple):
    """One LoRA on one layer: `scale * up @ down` is added to the weight's rows from `first_row` on."""

    down: Tensor
    up: Tensor
    scale: float
    first_row: int


class LayerLoras(NamedTuple):
    """All the patches of one layer's weight."""

    layer: Layer
    terms: list[Term]
    weight_function: LoraWeightFunction


def can_leave_unmerged(patcher: Patcher) -> bool:
    """Not where other code reads the patches: hooks, wrappers, another pack's methods, or clones on other cards."""
    several_cards = patcher.get_additional_models_with_key("multigpu")
    foreign = instance_overrides(patcher) or is_placed_by_another_pack(patcher)
    return not (is_patched_mid_run(patcher) or patcher.injections or foreign or several_cards)


def plain_loras(patcher: Patcher) -> dict[str, LayerLoras]:
    """By layer name, for the layers that have no other patch and that no other pack has changed."""
    swapped, found = swapped_prefixes(patcher), {}
    keys = (key for key in patcher.patches if key.startswith(PREFIX) and key.endswith(".weight"))
    for name in (key[len(PREFIX) : -len(".weight")] for key in keys):
        with suppress(KeyError):
            layer = layer_at(network(patcher), name)
            usable = hasattr(layer, "in_features") and hasattr(layer, "out_features") and is_unmodified(layer, ("",))
            if usable and not f"{name}.".startswith(swapped) and (entry := _layer_loras(patcher, name, layer)):
                found[name] = entry
    return found


def are_untouched(patcher: Patcher, found: Mapping[str, LayerLoras]) -> bool:
    """Whether the layers are still as `plain_loras` found them."""
    root = network(patcher)
    with suppress(KeyError):
        return all(layer_at(root, name) is x.layer and not has_hooks_or_forward(x.layer) for name, x in found.items())
    return False


def _layer_loras(patcher: Patcher, name: str, layer: Layer) -> LayerLoras | None:
    """None unless every patch is a plain LoRA, since other patches do not commute with one."""
    key = f"{PREFIX}{name}.weight"
    patches = list(patcher.patches[key])
    terms = [term for patch in patches if (term := _term(patch, layer))]
    return LayerLoras(layer, terms, LoraWeightFunction(key, patches)) if terms and len(terms) == len(patches) else None


def _term(patch: tuple[Any, ...], layer: Layer) -> Term | None:
    strength, adapter, weight_strength, offset, function, *unknown = patch
    if (type(adapter).__module__, type(adapter).__name__) != ("comfy.weight_adapter.lora", "LoRAAdapter"):
        return None
    up, down, alpha, *extras = adapter.weights  # a Tucker core, DoRA's norms and a new shape
    if unknown or weight_strength != 1 or function is not None or any(extra is not None for extra in extras):
        return None
    axis, first_row, rows = offset or (0, 0, layer.out_features)
    fits = axis == 0 and first_row + rows <= layer.out_features and len(down) > 0
    if not fits or (up.shape, down.shape) != ((rows, len(down)), (len(down), layer.in_features)):
        return None
    return Term(down, up, float(strength) * (1.0 if alpha is None else float(alpha) / len(down)), first_row)


# By the MODEL that the loader made, which lives as long as any clone of it does.
_clones: WeakKeyDictionary[Patcher, list[Patcher]] = WeakKeyDictionary()


def _clone_without(patcher: Patcher, unmerged: Collection[LayerLoras]) -> Patcher:
    """It has no parent: when a loaded clone is collected, ComfyUI goes on with the parent's patches."""
    keys = {entry.weight_function.key for entry in unmerged}
    remaining = {key: list(patches) for key, patches in patcher.patches.items() if key not in keys}
    family = [
        other
        for other in lineage(patcher)
        if other.model is patcher.model and (type(other), other.load_device) == (type(patcher), patcher.load_device)
    ]
    clones = _clones.setdefault(family[-1], [])
    clone = next((clone for clone in clones if _same(clone.patches, remaining)), None)
    if clone is None:
        clone = family[-1].clone()
        equals = (other.patches_uuid for other in family if _same(other.patches, remaining))
        clone.patches, clone.patches_uuid, clone.parent = remaining, next(equals, uuid.uuid4()), None
    loaded = loaded_patchers(patcher.load_device)  # ComfyUI holds these only weakly
    others = [other for other in clones if other is not clone]
    clones[:] = [clone, *(other for age, other in enumerate(others, 1) if age < KEPT_CLONES or other in loaded)]
    return clone


def _same(first: Any, second: Any) -> bool:
    """A LoRA node that runs again makes new adapters round the same tensors."""
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_same(value, second[key]) for key, value in first.items())
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    if type(first).__module__.startswith("comfy.weight_adapter."):
        return _same(first.weights, second.weights)
    return isinstance(first, int | float | str) and first == second


@contextmanager
def sampling_unmerged(
    guider: Guider, unmerged: Mapping[str, LayerLoras], detached: Callable[[Patcher, bool], None]
) -> Iterator[Callable[[], None]]:
    """The guider meanwhile samples a clone without them. ComfyUI's own layers get them through a weight function.

    Call the yielded function before each forward, as another pack may have replaced a layer's functions.
    """
    clone = _clone_without(guider.model_patcher, unmerged.values())
    on_detach(clone, detached)
    functions = {entry.layer: entry.weight_function for entry in unmerged.values()}
    with (
        overrides.patcher_replaced(guider, clone),
        overrides.with_weight_functions(clone, functions) as reinstall,
        gguf.with_weight_functions(functions),
    ):
        yield reinstall
