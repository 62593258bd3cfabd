"""What is settled before ComfyUI loads the model for a run: which LoRAs it leaves out, the plan, and the placement."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from .families import family_of
from .host import cloning, loras, patchers, sampling
from .host.loader import Loader, Placement, prioritize_over_encoders
from .host.loras import LayerLoras
from .host.types import Guider, Patcher, Transformer
from .linear.decision import NO_RAM
from .linear.loras import find_unmerged_loras
from .linear.plan import Plan, plan_for
from .linear.policy import Policy
from .linear.slots import SLOTS
from .linear.tuning import tune_for
from .report.counters import Report
from .runtime.family import Family
from .runtime.placement import GIB, place
from .runtime.state import ModelState, release_on_detach, state_for
from .settings import Settings

USUAL_ARENA = GIB


class Prepared(NamedTuple):
    """For one card's network."""

    family: Family
    state: ModelState
    plan: Plan
    loader: Loader
    loras: dict[str, LayerLoras]
    reinstall_loras: Callable[[], None] | None = None


def prepare(settings: Settings, guider: Guider, run: ExitStack, report: Report) -> dict[Transformer, Prepared]:
    """All that this changes in ComfyUI's objects is undone when `run` closes."""
    patchers.restore_modules(guider.model_patcher)
    weights_key = cloning.memo(guider.model_patcher).setdefault("identity", object()), guider.model_patcher.patches_uuid
    unmerged = find_unmerged_loras(guider.model_patcher, _policy(settings, guider.model_patcher))
    reinstall = None
    if unmerged:
        clone = loras.clone_without(guider.model_patcher, unmerged.values())
        sampling.on_detach(clone, release_on_detach)
        reinstall = run.enter_context(loras.sampling_unmerged(guider, clone, unmerged))
    prepared = {}
    for patcher in patchers.on_each_card(guider.model_patcher):
        card = _prepare_card(settings, guider, patcher, unmerged, run)
        card.state.weights_key = weights_key
        run.enter_context(card.family.during_run(patcher, settings.mode))
        prepared[patchers.network(patcher)] = card._replace(reinstall_loras=reinstall)
        if card.plan.short_of_ram:
            report.note(f"{NO_RAM.reason[0].upper()}{NO_RAM.reason[1:]}.")
    return prepared


def _bytes_to_reserve(state: ModelState, unmerged: dict[str, LayerLoras]) -> int:
    """What we will put on the card after the load."""
    factors = sum(2 * (term.down.numel() + term.up.numel()) for entry in unmerged.values() for term in entry.terms)
    return max(USUAL_ARENA - state.arena.size, 0) + max(factors - state.loras.buffer.size, 0)


def _slot_bytes_to_reserve(state: ModelState, placement: Placement, blocks: int) -> int:
    return max(SLOTS * sum((placement.ordered or {}).values()) // max(blocks, 1) - state.slots.size, 0)


def _policy(settings: Settings, patcher: Patcher) -> Policy:
    return Policy.of(settings, patcher.load_device, patchers.compute_dtype(patcher))


def _prepare_card(
    settings: Settings, guider: Guider, patcher: Patcher, unmerged: dict[str, LayerLoras], run: ExitStack
) -> Prepared:
    network, sampled = patchers.network(patcher), guider.model_patcher
    family, state = family_of(network), state_for(network, patcher.load_device)
    assert family is not None
    state.last_patcher_id, state.running = id(sampled), True
    run.callback(state.finish)
    if patcher is not sampled:
        patchers.restore_modules(patcher)
    plan = plan_for(patcher, sampled, _policy(settings, patcher), family.roles)
    tune_for(plan, patcher.load_device, bool(unmerged))
    copies = plan.copies.patcher if plan.copies else None
    if patcher.is_dynamic() and not plan.policy.stock_arithmetic:
        run.callback(lambda: prioritize_over_encoders([patcher, *filter(None, [copies])], state.pages_worth_keeping))
    placement = place(patcher, plan)._replace(copies=copies, reserved=_bytes_to_reserve(state, unmerged))
    placement = placement._replace(slots=_slot_bytes_to_reserve(state, placement, len(network.transformer_blocks)))
    return Prepared(family, state, plan, Loader(guider, patcher, placement, run), unmerged)
