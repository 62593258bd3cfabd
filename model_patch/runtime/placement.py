"""Which layers stay off the card: those that a copy stands in for, and modulation when the rest needs its room."""

from collections.abc import Iterable
from typing import NamedTuple

from ..host import memory
from ..host.patchers import is_repatched
from ..host.residency import evict
from ..host.types import Layer, Patcher
from ..linear.decision import Decision
from ..linear.formats.protocol import Role
from ..linear.plan import Plan

WORKING_MEMORY = 2 * 2**30  # the arena, the modulation table and ComfyUI's own margin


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
    needed = patcher.model_size() - _size(replaced) + (plan.copies.patcher.model_size() if plan.copies else 0)
    if needed + WORKING_MEMORY < memory.room(patcher.load_device):
        # ComfyUI rounds a LoRA into a resident fp8 layer, and mode 8bit promises to keep it.
        modulation = [layer for layer in modulation if layer.lora_in_16_bits and plan.policy.mode == "8bit"]
    off_card = tuple(decision.original for decision in (*replaced, *modulation))
    evict(patcher, off_card)
    return Placement(off_card, _size(modulation))


def _size(decisions: Iterable[Decision]) -> int:
    return sum(decision.size for decision in decisions)
