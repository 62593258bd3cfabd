"""What is settled before ComfyUI loads the model for a run: which LoRAs stay unmerged, the plan, and the placement."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import NamedTuple, cast

from .families import family_of
from .host import loras, patchers
from .host.cloning import memo
from .host.loader import Loader, prioritize_over_encoders
from .host.loras import LayerLoras
from .host.types import Guider, Patcher, Transformer
from .linear.decision import NO_RAM
from .linear.formats import recognise
from .linear.plan import Plan, plan_for
from .linear.policy import Policy
from .linear.tuning import tune_for
from .report.counters import Report
from .runtime.family import DiffusionFamily
from .runtime.placement import place
from .runtime.state import ModelState, release_on_detach, state_for
from .settings import Settings


class PreparedCard(NamedTuple):
    """What is settled for one card's network."""

    family: DiffusionFamily
    state: ModelState
    plan: Plan
    loader: Loader


class Prepared(NamedTuple):
    cards: dict[Transformer, PreparedCard]
    loras: dict[str, LayerLoras]  # that stay unmerged
    before_forward: Callable[[], None]


def prepare(settings: Settings, guider: Guider, run: ExitStack, report: Report) -> Prepared:
    """All that this changes in ComfyUI's objects is undone when `run` closes."""
    model = guider.model_patcher
    patchers.restore_modules(model)
    weights_key = memo(model).setdefault("identity", object()), model.patches_uuid
    unmerged = _loras_to_leave_unmerged(model, _policy(settings, model))
    sampling = loras.sampling_unmerged(guider, unmerged, release_on_detach) if unmerged else nullcontext(lambda: None)
    before_forward = run.enter_context(sampling)
    cards = {}
    for patcher in patchers.on_each_card(guider.model_patcher):
        card = cards[patchers.network(patcher)] = _prepare_card(settings, guider, patcher, unmerged, run)
        card.state.weights_key = weights_key
        run.enter_context(card.family.during_run(patcher, settings.mode))
        if card.plan.short_of_ram:
            report.note(f"{NO_RAM.reason[0].upper()}{NO_RAM.reason[1:]}.")
    return Prepared(cards, unmerged, before_forward)


def _loras_to_leave_unmerged(model: Patcher, policy: Policy) -> dict[str, LayerLoras]:
    """By layer name. On a 16-bit file in mode fast, a merged LoRA loses nothing and costs no time in a step."""
    if policy.stock_arithmetic or not model.patches or not loras.can_leave_unmerged(model):
        return {}
    # Looking at each patch takes a twentieth of a short run, so the result stays with the MODEL.
    cache_key = (policy, model.patches_uuid, *model.object_patches)
    known, unmerged = memo(model).get("loras", (None, {}))
    if known != cache_key or not loras.are_untouched(model, unmerged):
        plain, dynamic = loras.plain_loras(model), model.is_dynamic()
        formats = {name: found for name, entry in plain.items() if (found := recognise(entry.layer, dynamic))}
        pays = policy.mode == "8bit" or any(format.is_quantized for format in formats.values())
        unmerged = {name: plain[name] for name in formats} if pays else {}
        memo(model)["loras"] = cache_key, unmerged
    return cast(dict[str, LayerLoras], unmerged)


def _prepare_card(
    settings: Settings, guider: Guider, patcher: Patcher, unmerged: dict[str, LayerLoras], run: ExitStack
) -> PreparedCard:
    network, sampled = patchers.network(patcher), guider.model_patcher
    family, state = family_of(network), state_for(network, patcher.load_device)
    assert family is not None
    state.last_patcher_id, state.running = id(sampled), True
    run.callback(state.finish)
    if patcher is not sampled:
        patchers.restore_modules(patcher)
    plan = plan_for(patcher, sampled, _policy(settings, patcher), family.roles)
    tune_for(plan, patcher.load_device, bool(unmerged))
    placement = place(patcher, plan, state, unmerged)
    if patcher.is_dynamic() and not plan.policy.stock_arithmetic:
        models = [patcher, *filter(None, [placement.copies])]
        run.callback(lambda: prioritize_over_encoders(models, state.pages_worth_keeping))
    return PreparedCard(family, state, plan, Loader(guider, patcher, placement, run))


def _policy(settings: Settings, patcher: Patcher) -> Policy:
    return Policy.of(settings, patcher.load_device, patchers.compute_dtype(patcher))
