"""The decisions for all linear layers of a MODEL. Placement and the blocks both read this, so they cannot disagree."""

import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import torch

from ...kernels.backend import Refusal
from ..host import patchers
from ..host.layers import has_foreign_functions, has_functions
from ..host.modules import has_hooks_or_forward, layer_at
from ..host.patchers import is_placed_by_another_pack
from ..host.types import Layer, Patcher, Transformer
from .copies import QuantizedCopies, find_copies, fit_in_ram, make_copies
from .decision import NO_RAM, PLACED_BY_ANOTHER_PACK, Decision, decide
from .formats.protocol import Role
from .policy import Policy

MAX_COPIES = 2  # sets for a card: enough to alternate between two MODELs, as a two-pass workflow does
Roles = Callable[[Transformer], Iterable[tuple[str, Role]]]


@dataclass(frozen=True)
class Plan:
    """It is made before ComfyUI loads the model, since it says what to load."""

    policy: Policy
    decisions: Mapping[str, Decision]  # by the layer's name in the network
    copies: QuantizedCopies | None = None
    short_of_ram: bool = False

    def decision(self, patcher: Patcher, name: str, layer: Layer, role: Role) -> Decision:
        """Loading swaps in a MODEL's object patches, and hooks can come at any time. Such a layer is decided anew."""
        decision = self.decisions.get(name)
        if decision and decision.copy is not None and has_foreign_functions(decision.original):
            decision = None  # the copy was made without them
        if decision is None or decision.original is not layer or decision.is_stale:
            decision = decide(self.policy, layer, role, patchers.is_patched(patcher, name), dynamic=False)
        return decision.patched_at_each_call(self.policy) if decision.format and has_functions(layer) else decision


@dataclass(frozen=True)
class _CachedPlan:
    plan: Plan
    cache_key: Hashable
    touched: list[Layer]

    def is_valid(self, cache_key: Hashable) -> bool:
        """Never for a plan that was short of RAM, since there may be more now."""
        return self.cache_key == cache_key and self.touched == _touched(self.plan) and not self.plan.short_of_ram


# A MODEL keeps its plan, and so its copies, for as long as ComfyUI caches it. There is one for each card.
_cached_plans: WeakKeyDictionary[Patcher, dict[Hashable, _CachedPlan]] = WeakKeyDictionary()


def plan_for(patcher: Patcher, holder: Patcher, policy: Policy, roles: Roles) -> Plan:
    """`holder` is the MODEL that is sampled, which differs from `patcher` for a multi-GPU clone."""
    # Bypass LoRAs are injections, and call the original layers.
    may_copy = not patchers.is_patched_mid_run(patcher) and not patcher.injections
    cache_key = (policy, patcher.patches_uuid, may_copy, is_placed_by_another_pack(patcher), *patcher.object_patches)
    by_card, card = _cached_plans.setdefault(holder, {}), (patcher.load_device, id(patcher.model))
    if card not in by_card or not by_card[card].is_valid(cache_key):
        # An outdated plan stays listed meanwhile, so that its copies can be reused, and count against the limit.
        plan = _make(patcher, policy, roles, may_copy)
        by_card[card] = _CachedPlan(plan, cache_key, _touched(plan))
    plan = by_card[card].plan
    if plan.copies:
        plan.copies.last_used = time.monotonic()
    return plan


def _make_room_for_copies(device: torch.device) -> None:
    """Forgets the plans that hold all but the newest sets of copies, however many MODELs ComfyUI caches."""
    plans = [(by_card, card, cached.plan) for by_card in _cached_plans.values() for card, cached in by_card.items()]
    held = {plan.copies for *_, plan in plans if plan.copies and plan.copies.patcher.load_device == device}
    stale = sorted(held, key=lambda copies: -copies.last_used)[MAX_COPIES - 1 :]
    for by_card, card, plan in plans:
        if plan.copies in stale:
            del by_card[card]
    for copies in stale:
        copies.unload()


def _touched(plan: Plan) -> list[Layer]:
    return [decision.original for decision in plan.decisions.values() if has_hooks_or_forward(decision.original)]


def _make(patcher: Patcher, policy: Policy, roles: Roles, may_copy: bool) -> Plan:
    network, dynamic = patchers.network(patcher), patcher.is_dynamic()
    swapped = patchers.swapped_prefixes(patcher)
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
    if is_placed_by_another_pack(patcher):
        placed = {name: _as_fast(patcher, policy, name, decisions[name], PLACED_BY_ANOTHER_PACK) for name in formats}
        return Plan(policy, decisions | placed)
    copies = find_copies(patcher, formats)
    if copies is None:
        _make_room_for_copies(patcher.load_device)
        if not fit_in_ram(decisions[name].original for name in formats):
            as_fast = {name: _as_fast(patcher, policy, name, decisions[name], NO_RAM) for name in formats}
            return Plan(policy, decisions | as_fast, short_of_ram=True)
        copies = make_copies(patcher, formats)
    converted = {name: decisions[name].with_copy(copy) for name, copy in copies.layers.items()}
    return Plan(policy, decisions | converted, copies)


def _as_fast(patcher: Patcher, policy: Policy, name: str, wanted: Decision, why: Refusal) -> Decision:
    patched, dynamic = patchers.is_patched(patcher, name), patcher.is_dynamic()
    decision = decide(policy._replace(mode="fast"), wanted.original, wanted.role, patched, dynamic)
    return replace(decision, why_16_bit=why if wanted.why_16_bit else None)
