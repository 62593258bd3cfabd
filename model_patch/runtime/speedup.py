"""Times a block both ways on the user's card. The ratio goes into the status, and never changes the path."""

import logging
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ..host import overrides
from ..host.residency import is_streamed
from ..host.sampling import is_cancel
from ..linear.decision import FORWARD_REPLACED, Decision
from .context import RunContext

LOG = logging.getLogger(__name__)
MAX_ROWS = 4096  # of a batch's pictures together: enough to keep any card busy, and stock needs little VRAM for them
ROUNDS = 4  # the fastest counts, since whatever disturbs a round makes it longer
HEAD_START = 20_000_000  # clock cycles, about 10 ms, for which the card waits while the launches reach its queue


class Benchmark(NamedTuple):
    ours: Callable[[], object]
    stock: Callable[[], object]
    untimed: Sequence[nn.Module] = ()  # these run once, so that neither side pays for them


class BlockTimer:
    """For one run. A ratio holds for as long as the loaded model, and for jobs of up to twice the rows."""

    def __init__(self, context: RunContext) -> None:
        self._context, self._is_waiting = context, context.policy.card is not None

    def is_due(self, key: Hashable, rows: int) -> bool:
        """True at most once. If the ratio for `key` is known, it is reported instead."""
        if not self._is_waiting:
            return False
        self._is_waiting, self._key = False, (key, min(rows, MAX_ROWS).bit_length(), self._context.uses_graphs)
        self._report()
        return self._key not in self._context.state.speedups

    def time(self, linears: Sequence[Decision], benchmark: Callable[[], Benchmark]) -> None:
        """It overwrites the arena's contents.

        Streamed weights would time the bus, and another pack's code may count its calls. A later run then tries again.
        """
        context = self._context
        if any(
            linear.why_own_forward is FORWARD_REPLACED or is_streamed([linear.source], context.device)
            for linear in linears
        ):
            return
        try:
            with context.checking():
                ratio = context.state.speedups[self._key] = self._ratio(linears, benchmark())
        except Exception as error:
            if is_cancel(error):
                raise
            LOG.debug("Qwen Fast: a block could not be timed.", exc_info=error)
            context.state.speedups[self._key] = None
        else:
            if ratio < 1:
                LOG.warning("Qwen Fast: a block runs at %.2f times stock's speed. %s", ratio, self._advice())
        torch.cuda.empty_cache()  # the other blocks are about to load
        self._report()

    def _ratio(self, linears: Sequence[Decision], benchmark: Benchmark) -> float:
        """Stock is timed at its best: with its weights on the card, and no LoRA left to add to them."""
        replays = self._context.uses_graphs and not any(linear.why_own_forward for linear in linears)
        with overrides.forwards_replaced((module, _once(module.forward)) for module in benchmark.untimed):
            ours = milliseconds(benchmark.ours, replays)
            with overrides.unpatched_on_card([linear.original for linear in linears], self._context.device):
                return milliseconds(benchmark.stock, False) / ours

    def _report(self) -> None:
        if ratio := self._context.state.speedups.get(self._key):
            self._context.report.record_speedup(ratio, self._advice())

    def _advice(self) -> str:
        if self._context.attends_in_8_bits and not self._context.int8_attention_is_implied:
            return "Try attention_8bit off in Qwen Speed Mode."
        if self._context.policy.mode == "8bit":
            return "Try mode fast."
        return "Try a Qwen Speed Mode node with native_kernels off."


def milliseconds(work: Callable[[], object], replays: bool) -> float:
    """Graphs spare the time that launching takes. So for work that `replays`, only the card's own time counts."""
    work()  # compiles and plans
    torch.cuda.current_stream().synchronize()  # or the first round's launches would hide behind it
    head_start, times = HEAD_START if replays else 0, []
    for _ in range(ROUNDS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(head_start)
        start.record()
        work()
        end.record()
        if start.query():  # this CPU needs longer for the launches
            head_start *= 2
        end.synchronize()
        times.append(start.elapsed_time(end))
    return float(min(times))


def _once(forward: Callable[..., object]) -> Callable[..., object]:
    results: list[object] = []

    def remembered(*args: Any) -> object:
        results[:] = results or [forward(*args)]
        return results[0]

    return remembered
