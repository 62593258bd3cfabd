"""The first-use check: our output against ComfyUI's own, on the user's card, weights and ComfyUI.

It runs on a crop of the input. Among thousands of rows, attention averages a wrong mask or position away.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.backend import Refusal
from ..host import overrides
from ..host.prefetch import unrecorded
from ..host.types import Layer
from ..host.version import UPDATE
from ..linear.decision import Decision
from ..linear.formats import recognise
from .context import RunContext
from .guard import guarded


class Outputs(NamedTuple):
    streams: Sequence[Tensor]
    attention: Sequence[Tensor]  # before its projection; in a stream, a small gate or a large MLP would hide it


class Trial(NamedTuple):
    """Each function must return tensors that the others leave alone."""

    given: Callable[[], Sequence[Tensor]]  # what the streams would be if the checked blocks added nothing
    ours: Callable[[], Outputs]
    stock: Callable[[], Outputs]


class Distances(NamedTuple):
    streams: float  # as a share of what the checked blocks add to their input
    attention: float  # as a share of its output


# Rounding alone gives up to 0.005 in 16 bits and 0.06 in 8. A wrong mask, position or scale gives 0.38 or more in
# attention, whose limit is the wider because a sharper softmax magnifies rounding.
LIMITS_16_BIT = Distances(0.03, 0.05)
LIMITS_8_BIT = Distances(0.2, 0.25)
LIMITS_8_BIT_ATTENTION = Distances(0.1, 0.15)  # with linear layers in 16 bits
OTHER_SHAPES = Refusal("the first-use check found that stock's output has another shape or type", UPDATE)
OTHER_BITS = Refusal("the first-use check found bits that differ from stock's", UPDATE)


def spread(rows: int, most: int, device: torch.device) -> Tensor:
    """The indices of at most that many rows, evenly apart, from the first to the last."""
    count = min(rows, most)
    return torch.arange(count, device=device) * (rows - 1) // max(count - 1, 1)


@contextmanager
def inputs_of(layers: Sequence[Layer]) -> Iterator[list[list[Tensor]]]:
    """Copies of what each layer is called with meanwhile."""
    seen: dict[Layer, list[Tensor]] = {layer: [] for layer in layers}

    def keep(layer: Layer, args: tuple[Tensor, ...]) -> None:
        with unrecorded():
            seen[layer].append(args[0].clone())

    with overrides.inputs_shown(layers, keep):
        yield [seen[layer] for layer in layers]


def first_use(
    context: RunContext, key: Hashable, linears: Sequence[Decision], trial: Callable[[], Trial]
) -> Refusal | None:
    """Records the verdict under `key`, unless stock gives nothing to judge by. It overwrites the arena's contents."""
    with context.checking():
        return guarded(context, "the first-use check", lambda: _hold(context, key, linears, trial()))


def _hold(context: RunContext, key: Hashable, linears: Sequence[Decision], trial: Trial) -> Refusal | None:
    eight_bit = any(linear.rounds_to_8_bits for linear in linears)
    ours = partial(guarded, context, "the fast block", trial.ours)
    outputs = ours()

    # Stock's 8-bit product clips large inputs and ours does not, so the yardstick is its 16-bit one.
    originals = [linear.original for linear in linears] if eight_bit else []
    clipping = [layer for layer in originals if (format := recognise(layer)) and format.stock_input]
    with overrides.multiplied_in_16_bits(clipping):
        expected = trial.stock()
    if isinstance(outputs, Refusal):
        context.state.verdicts[key] = outputs
    elif all(bool(x.isfinite().all()) for x in expected.streams):
        judge = partial(_verdict, stock=expected, given=trial.given, limits=_limits(context, eight_bit))
        # A LoRA on an 8-bit layer is rounded only after the call that loads it, so a second try may agree.
        context.state.verdicts[key] = judge(outputs) and judge(ours())
    if context.attends_in_8_bits and (refusal := context.state.verdicts.get(key)):
        context.state.verdicts[key] = refusal._replace(fix="Turn attention_8bit off in Qwen Speed Mode.")
    return context.state.verdicts.get(key)


def _limits(context: RunContext, eight_bit: bool) -> Distances | None:
    if context.policy.mode == "exact":
        return None
    if eight_bit:
        return LIMITS_8_BIT
    return LIMITS_8_BIT_ATTENTION if context.attends_in_8_bits else LIMITS_16_BIT


def _verdict(
    ours: Outputs | Refusal, stock: Outputs, given: Callable[[], Sequence[Tensor]], limits: Distances | None
) -> Refusal | None:
    """Without `limits`, the bits must be the same."""
    if isinstance(ours, Refusal):
        return ours
    mine, theirs = [*ours.streams, *ours.attention], [*stock.streams, *stock.attention]
    if [(x.shape, x.dtype) for x in mine] != [(x.shape, x.dtype) for x in theirs]:
        return OTHER_SHAPES
    if limits is None:
        return None if all(map(torch.equal, mine, theirs)) else OTHER_BITS
    for place, found, limit in zip(("the block", "attention"), distances(ours, stock, given()), limits, strict=True):
        if not found <= limit:  # written so that NaN fails
            return Refusal(f"the first-use check found a difference of {found:.1%} from stock in {place}", UPDATE)
    return None


def distances(ours: Outputs, stock: Outputs, given: Sequence[Tensor]) -> Distances:
    """The largest of each kind."""
    streams = [_distance(*outputs) for outputs in zip(ours.streams, stock.streams, given, strict=True)]
    attention = [_distance(*outputs, 0.0) for outputs in zip(ours.attention, stock.attention, strict=True)]
    return Distances(torch.stack(streams).max().item(), torch.stack(attention).max().item())


def _distance(ours: Tensor, stock: Tensor, given: Tensor | float) -> Tensor:
    """Leaves out the last bit of each value: in a residual channel near 10**7 that bit outweighs a whole block."""
    excess = (ours - stock).abs_().sub_(stock.abs(), alpha=torch.finfo(stock.dtype).eps).clamp_(min=0)
    sizes: list[Tensor] = [torch.linalg.vector_norm(x, dtype=torch.float32) for x in (excess, stock - given)]
    return sizes[0] / sizes[1].clamp(min=1e-30)
