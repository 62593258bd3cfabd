"""What is settled before ComfyUI loads the model for a run: which LoRAs it leaves out, the plan, and the placement."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import NamedTuple

from .families import family_of
from .host import cloning, load_order, loras, overrides, pages, patchers, sampling
from .host.loras import Taken
from .host.reloading import loading_once
from .host.staging import staging_in_order
from .host.types import Guider, Patcher, Transformer
from .linear.decision import NO_RAM
from .linear.loras import take_out
from .linear.plan import Plan, plan_for
from .linear.policy import Policy
from .linear.tuning import tune_for
from .report.counters import Report
from .runtime.family import Family
from .runtime.placement import GIB, Placement, place
from .runtime.state import ModelState, release_on_detach, state_for
from .settings import Settings

USUAL_ARENA = GIB


class Prepared(NamedTuple):
    """For one card's network."""

    family: Family
    state: ModelState
    plan: Plan
    placement: Placement
    loras: dict[str, Taken]
    put_back_loras: Callable[[], None] | None = None


def prepare(settings: Settings, guider: Guider, run: ExitStack, report: Report) -> dict[Transformer, Prepared]:
    """All that this changes in ComfyUI's objects is undone when `run` closes."""
    patchers.restore_modules(guider.model_patcher)
    weights_key = cloning.memo(guider.model_patcher).setdefault("identity", object()), guider.model_patcher.patches_uuid
    taken = take_out(guider.model_patcher, _policy(settings, guider.model_patcher))
    put_back = None
    if taken:
        clone = loras.clone_without(guider.model_patcher, taken.values())
        sampling.on_detach(clone, release_on_detach)
        put_back = run.enter_context(loras.sampling_without(guider, clone, taken))
    sampled, prepared = guider.model_patcher, {}
    for patcher in patchers.on_each_card(sampled):
        card = _prepare_card(settings, patcher, sampled, taken, run)
        card.state.weights_key = weights_key
        run.enter_context(card.family.during_run(patcher, settings.mode))
        prepared[patchers.network(patcher)] = card._replace(put_back_loras=put_back)
        if card.plan.short_of_ram:
            report.note(f"{NO_RAM.reason[0].upper()}{NO_RAM.reason[1:]}.")
        if saved := card.placement.modulation_bytes:
            report.note(f"Modulation weights stay off the card, which saves {saved / 1e9:.1f} GB.")
            run.enter_context(overrides.smaller_by(patcher, saved))
        for override in _loading_block_by_block(patcher, card):
            run.enter_context(override)
    copies = [card.plan.copies.patcher for card in prepared.values() if card.plan.copies]
    for patcher in (sampled, *copies):
        run.enter_context(loading_once(patcher))
    if copies:
        run.enter_context(overrides.loaded_with(sampled, copies))
    return prepared


def _loading_block_by_block(patcher: Patcher, card: Prepared) -> Iterator[overrides.Override]:
    """So that the blocks on the card are whole, and can replay graphs."""
    ordered, copies = card.placement.ordered, card.plan.copies
    if ordered and not patcher.is_dynamic():
        yield load_order.loading_in_order(patcher, ordered, card.placement.off_card, _to_come(card))
    elif ordered:
        yield staging_in_order(patcher, list(ordered))
        if copies:
            yield staging_in_order(copies.patcher, list(copies.layers.values()))


def _to_come(card: Prepared) -> int:
    """What we will put on the card after the load. Without dynamic VRAM, no weight makes way for it then."""
    factors = sum(2 * (term.down.numel() + term.up.numel()) for entry in card.loras.values() for term in entry.terms)
    return max(USUAL_ARENA - card.state.arena.size, 0) + max(factors - card.state.loras.buffer.size, 0)


def _policy(settings: Settings, patcher: Patcher) -> Policy:
    return Policy.of(settings, patcher.load_device, patchers.compute_dtype(patcher))


def _prepare_card(
    settings: Settings, patcher: Patcher, sampled: Patcher, taken: dict[str, Taken], run: ExitStack
) -> Prepared:
    network = patchers.network(patcher)
    family, state = family_of(network), state_for(network, patcher.load_device)
    assert family is not None
    state.user, state.running = id(sampled), True
    run.callback(state.finish)
    if patcher is not sampled:
        patchers.restore_modules(patcher)
    plan = plan_for(patcher, sampled, _policy(settings, patcher), family.roles)
    tune_for(plan, patcher.load_device, bool(taken))
    if patcher.is_dynamic() and not plan.policy.stock_arithmetic:
        ours = [patcher, *([plan.copies.patcher] if plan.copies else [])]
        run.callback(lambda: pages.keep_before_encoders(ours, state.pages_worth_keeping))
    return Prepared(family, state, plan, place(patcher, plan), taken)
