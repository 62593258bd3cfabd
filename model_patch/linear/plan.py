"""The decisions for all linear layers of a MODEL. Placement and the blocks both read this, so they cannot disagree."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from ..host import patchers
from ..host.layers import has_functions
from ..host.modules import is_plain, is_touched, layer_at
from ..host.types import Layer, Patcher, Transformer
from .copies import Copies, copies_for
from .decision import REPLACED, Decision, decide
from .formats.protocol import Role
from .policy import Policy

Roles = Callable[[Transformer], Iterable[tuple[str, Role]]]


@dataclass(frozen=True)
class Plan:
    """It is made before ComfyUI loads the model, since it says what to load."""

    policy: Policy
    decisions: Mapping[str, Decision]  # by the layer's name in the network
    copies: Copies | None = None

    def decision(self, patcher: Patcher, name: str, layer: Layer, role: Role) -> Decision:
        """Loading swaps in a MODEL's object patches, and hooks can come at any time. Such a layer is decided anew."""
        decision = self.decisions.get(name)
        if decision is None or decision.original is not layer or (decision.why_called is REPLACED) == is_plain(layer):
            decision = decide(self.policy, layer, role, patchers.is_patched(patcher, name), dynamic=False)
        return (
            decision.patched_at_each_call(self.policy) if decision.input_format and has_functions(layer) else decision
        )


@dataclass(frozen=True)
class _Kept:
    plan: Plan
    premises: Hashable
    touched: list[Layer]


# A MODEL keeps its plan, and so its copies, for as long as ComfyUI caches it. There is one for each card.
_kept: WeakKeyDictionary[Patcher, dict[Hashable, _Kept]] = WeakKeyDictionary()


def plan_for(patcher: Patcher, holder: Patcher, policy: Policy, roles: Roles) -> Plan:
    """`holder` is the MODEL that is sampled, which differs from `patcher` for a multi-GPU clone."""
    patchers.restore_modules(patcher)
    may_copy = not patchers.is_repatched(patcher) and not patcher.injections  # bypass LoRAs call the original layers
    premises = (policy, patcher.patches_uuid, may_copy, *patcher.object_patches)
    by_card, card = _kept.setdefault(holder, {}), (patcher.load_device, id(patcher.model))
    kept = by_card.get(card)
    if kept is None or kept.premises != premises or kept.touched != _touched(kept.plan):
        plan = _make(patcher, policy, roles, may_copy)
        kept = by_card[card] = _Kept(plan, premises, _touched(plan))
    return kept.plan


def _touched(plan: Plan) -> list[Layer]:
    return [decision.original for decision in plan.decisions.values() if is_touched(decision.original)]


def _make(patcher: Patcher, policy: Policy, roles: Roles, may_copy: bool) -> Plan:
    network, dynamic = patchers.network(patcher), patcher.is_dynamic()
    swapped = [f"{name}." if name else "" for name in patchers.swapped_names(patcher)]
    decisions = {}
    for name, role in roles(network):
        if any(f"{name}.".startswith(other) or other.startswith(f"{name}.") for other in swapped):
            continue
        with suppress(KeyError):  # a block that lacks a layer is refused when it is bound
            layer = layer_at(network, name)
            decisions[name] = decide(policy, layer, role, patchers.is_patched(patcher, name), dynamic)
    formats = {name: decision.wants_copy for name, decision in decisions.items() if decision.wants_copy}
    if not (formats and may_copy):
        return Plan(policy, decisions)
    copies = copies_for(patcher, formats)
    converted = {name: decisions[name].with_copy(copy) for name, copy in copies.layers.items()}
    return Plan(policy, decisions | converted, copies)
