"""Which layers stay off the card: those that a copy stands in for, and modulation when the workflow needs its room."""

from collections.abc import Iterable
from typing import NamedTuple

from ..host import memory
from ..host.patchers import is_repatched
from ..host.residency import evict
from ..host.types import Layer, Patcher
from ..linear.decision import Decision
from ..linear.formats.protocol import Role
from ..linear.plan import Plan

GIB = 2**30
WORKING_MEMORY = 6 * GIB  # the VAE's at the model's usual sizes, which is more than ours, and LoRAs and tables
USUAL_ENCODER = 9 * GIB  # it may not have run yet, but it will as soon as the prompt changes


class Placement(NamedTuple):
    off_card: tuple[Layer, ...] = ()
    modulation_bytes: int = 0  # how much of that is modulation


def place(patcher: Patcher, plan: Plan) -> Placement:
    """Only dynamic VRAM can be told about single layers. It also evicts what an earlier run left on the card."""
    if plan.policy.stock_arithmetic or is_repatched(patcher) or not patcher.is_dynamic():
        return Placement()
    decisions = plan.decisions.values()
    replaced = [decision for decision in decisions if decision.copy is not None]
    modulation = [decision for decision in decisions if decision.role is Role.MODULATION]
    weights = patcher.model_size() - _size(replaced) + (plan.copies.patcher.model_size() if plan.copies else 0)
    others = max(memory.others_in_workflow(patcher), USUAL_ENCODER)
    if weights + others + WORKING_MEMORY < memory.room(patcher.load_device):
        # ComfyUI rounds its patches into a resident fp8 layer, and not into one that streams.
        modulation = [decision for decision in modulation if decision.lora_in_16_bits and plan.policy.mode == "8bit"]
    off_card = tuple(decision.original for decision in (*replaced, *modulation))
    evict(patcher, off_card)
    return Placement(off_card, _size(modulation))


def _size(decisions: Iterable[Decision]) -> int:
    return sum(decision.size for decision in decisions)
