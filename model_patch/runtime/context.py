"""What the blocks of one network work with during one run."""

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import torch

from ...kernels.backend import Refusal, vendor_refusal
from ...kernels.dispatch import Dispatcher
from ..host.attention import int8_attention
from ..host.loader import Loader
from ..host.patchers import network
from ..host.residency import Pinned
from ..host.types import Layer, Patcher
from ..linear.apply import Linears
from ..linear.decision import Decision
from ..linear.formats.protocol import Role
from ..linear.plan import Plan
from ..report import features
from ..report.counters import Report
from .state import ModelState

SEVERAL_CARDS = Refusal("capture is not safe while other cards' threads run", "Run one ComfyUI for each card.")


class RunContext:
    """Decisions are in `plan`, counters in `report`, and what outlives the run in `state`."""

    def __init__(
        self,
        patcher: Patcher,
        plan: Plan,
        state: ModelState,
        report: Report,
        loader: Loader | None,
        several_cards: bool,
        attention_8bit: bool = False,
    ) -> None:
        self.patcher, self.network, self.plan, self.policy = patcher, network(patcher), plan, plan.policy
        self.state, self.device, self.arena, self.report = state, state.device, state.arena, report
        self.loader, self.loras = loader, state.loras
        no_kernels = self.policy.why_no_kernels
        self.ops = Dispatcher(report, dict.fromkeys(features.TRITON, no_kernels) if no_kernels else state.broken)
        self.linears = Linears(self.ops, report, self.arena, state.slots, self.policy.stock_arithmetic)
        self.why_no_graphs = vendor_refusal(self.device) or (SEVERAL_CARDS if several_cards else None)
        self.forwards_by_shape: Counter[Hashable] = Counter()  # that attention has been through
        self.is_checking = False
        self.pinned: Pinned | None = None  # the weights of the block that runs now

        if self.policy.stock_arithmetic:
            report.leave_out(["fused_gelu", "attention"], "it needs our kernels, which do not run here", overrule=False)
        elif self.policy.card and self.policy.card.kind.attention == "cudnn":
            if attention_8bit:
                report.leave_out(["attention_8bit"], "cuDNN's attention is faster on this card")
        else:
            report.leave_out(["attention"], "ComfyUI's own back end is kept; others are measured on Hopper cards only")
        wanted = attention_8bit and not report.is_off("attention_8bit")
        self.int8_attention = no_kernels or int8_attention(self.device) if wanted else None
        self.int8_attention_is_implied = False  # by the mode, and so never a fallback

    def imply_int8_attention(self) -> None:
        """Mode 8bit takes it, where the card gains by that."""
        card = self.policy.card
        if self.int8_attention is None and self.policy.mode == "8bit" and card and card.kind.attention == "int8":
            self.int8_attention, self.int8_attention_is_implied = int8_attention(self.device), True
            if isinstance(self.int8_attention, Refusal):
                self.do_without_int8_attention(self.int8_attention.reason)

    def do_without_int8_attention(self, reason: str) -> None:
        self.int8_attention = None
        self.report.leave_out(["attention_8bit"], reason)

    @property
    def uses_graphs(self) -> bool:
        return not (self.why_no_graphs or self.report.is_off("cuda_graph"))

    @property
    def attends_in_8_bits(self) -> bool:
        return callable(self.int8_attention)

    def decision(self, name: str, layer: Layer, role: Role) -> Decision:
        decision = self.plan.decision(self.patcher, name, layer, role)
        if self.loader and decision.copy is None and role is not Role.MODULATION:
            self.loader.allow_on_card(layer)  # a hook may have come since its copy was planned
        lora = self.loras.factors(name, decision)
        return decision if lora is None else decision.with_lora(lora)

    @contextmanager
    def checking(self) -> Iterator[None]:
        """What runs inside is neither counted nor captured, and has no bearing on what follows."""
        saved = self.is_checking, self.forwards_by_shape
        self.is_checking, self.forwards_by_shape = True, self.forwards_by_shape.copy()
        try:
            with self.report.deferred():
                yield
        finally:
            self.is_checking, self.forwards_by_shape = saved

    def has_room_to_allocate(self) -> bool:
        return torch.cuda.mem_get_info(self.device)[0] > 2 * self.arena.size + 2**30
