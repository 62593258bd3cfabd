"""The first-use check: our output against ComfyUI's own, on the user's card, weights and ComfyUI.

It runs on a crop of the input. Among thousands of rows, attention averages a wrong mask or position away.
"""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ...kernels.advice import UPDATE
from ...kernels.backend import Refusal
from ..host import overrides
from ..host.prefetch import malloc_graph_paused
from ..host.types import Layer
from ..linear.decision import Decision
from . import products
from .context import RunContext
from .guard import guarded
from .products import Difference, Recording

Call = TypeVar("Call", bound=tuple[Any, ...])


class Outputs(NamedTuple):
    streams: Sequence[Tensor]
    attention: Sequence[Tensor]  # before its projection; in a stream, a small gate or a large MLP would hide it
    recording: Recording | None = None  # of our side, where it rounds to 8 bits
    changed_shared_inputs: bool = False  # by stock; our block would leave the next one other values


class Trial(NamedTuple):
    """Each function must return tensors that the others leave alone, and give ComfyUI's code only copies."""

    given: Callable[[], Sequence[Tensor]]  # what the streams would be if the checked blocks added nothing
    ours: Callable[[], Outputs]
    stock: Callable[[], Outputs]
    after_attention: Collection[Layer] = ()  # the layers that read its output


class Distances(NamedTuple):
    streams: float  # as a share of what the checked blocks add to their input
    attention: float  # as a share of its output


# Rounding alone gives up to 0.005. A wrong mask, position or scale gives 0.35 or more in attention, whose limit is the
# wider because a sharper softmax magnifies rounding.
LIMITS = Distances(0.03, 0.05)
LIMITS_8_BIT_ATTENTION = Distances(0.03, 0.15)
LIMITS_ROUNDED_PATCH = Distances(0.2, 0.25)  # for an 8-bit encoder with a LoRA, whose products are not recorded
LARGEST_COPIED_OPTION = 2**20  # bytes; another pack may keep gigabytes there
MAX_COPY_DEPTH = 4
CHANGED_INPUTS = Refusal(
    "the first-use check found that stock's block writes into inputs that all blocks share", UPDATE
)
OTHER_SHAPES = Refusal("the first-use check found that stock's output has another shape or type", UPDATE)
OTHER_BITS = Refusal("the first-use check found bits that differ from stock's", UPDATE)


def evenly_spaced(rows: int, most: int, device: torch.device) -> Tensor:
    """The indices of at most that many rows, evenly apart, from the first to the last."""
    count = min(rows, most)
    return torch.arange(count, device=device) * (rows - 1) // max(count - 1, 1)


def copied(call: Call) -> Call:
    """A named tuple of arguments, for one run of code that may write into any of them."""
    return type(call)(*(_copy(argument, MAX_COPY_DEPTH, isinstance(argument, dict)) for argument in call))


def _copy(value: Any, depth: int, is_option: bool) -> Any:
    if isinstance(value, Tensor):
        return value if is_option and value.nbytes > LARGEST_COPIED_OPTION else value.clone()
    if depth and type(value) is dict:
        return {name: _copy(item, depth - 1, is_option) for name, item in value.items()}
    if depth and type(value) in (list, tuple):
        return type(value)(_copy(item, depth - 1, is_option) for item in value)
    return value


@contextmanager
def inputs_of(layers: Sequence[Layer]) -> Iterator[list[list[Tensor]]]:
    """Copies of what each layer is called with meanwhile."""
    seen: dict[Layer, list[Tensor]] = {layer: [] for layer in layers}

    def keep(layer: Layer, args: tuple[Tensor, ...]) -> None:
        with malloc_graph_paused():
            seen[layer].append(args[0].clone())

    with overrides.inputs_observed(layers, keep):
        yield [seen[layer] for layer in layers]


def first_use(
    context: RunContext, key: Hashable, linears: Sequence[Decision], trial: Callable[[], Trial]
) -> Refusal | None:
    """Records the verdict under `key`, unless stock gives nothing to judge by. It overwrites the arena's contents."""
    with context.checking():
        return guarded(context, "the first-use check", lambda: _compare(context, key, linears, trial()))


def _compare(context: RunContext, key: Hashable, linears: Sequence[Decision], trial: Trial) -> Refusal | None:
    for _ in range(2):  # a LoRA on an 8-bit layer is rounded only after the call that loads it
        ours = guarded(context, "the fast block", trial.ours)
        recording = None if isinstance(ours, Refusal) else ours.recording
        limits = _limits(context, linears, teacher_forced=recording is not None)
        with (
            products.in_16_bits(linears),
            products.teacher_forcing(recording, trial.after_attention, limits) as layer_differences,
        ):
            stock = trial.stock()
        if isinstance(ours, Refusal):
            refusal: Refusal | None = ours
            break
        if not all(bool(x.isfinite().all()) for x in stock.streams):
            return None
        refusal = _verdict(ours, stock=stock, given=trial.given, limits=limits, layer_differences=layer_differences)
        if refusal is None:
            break
    if refusal and context.attends_in_8_bits:
        refusal = refusal._replace(fix="Turn attention_8bit off in Qwen Speed Mode.")
    context.state.verdicts[key] = refusal
    return refusal


def _limits(context: RunContext, linears: Sequence[Decision], teacher_forced: bool) -> Distances | None:
    if context.policy.mode == "exact":
        return None
    if not teacher_forced and any(linear.rounds_to_8_bits for linear in linears):
        return LIMITS_ROUNDED_PATCH
    return LIMITS_8_BIT_ATTENTION if context.attends_in_8_bits else LIMITS


def _verdict(
    ours: Outputs,
    stock: Outputs,
    given: Callable[[], Sequence[Tensor]],
    limits: Distances | None,
    layer_differences: Sequence[Difference],
) -> Refusal | None:
    """Without `limits`, the bits must be the same."""
    mine, theirs = [*ours.streams, *ours.attention], [*stock.streams, *stock.attention]
    if [(x.shape, x.dtype) for x in mine] != [(x.shape, x.dtype) for x in theirs]:
        return OTHER_SHAPES
    if stock.changed_shared_inputs:
        return CHANGED_INPUTS
    if limits is None:
        return None if all(map(torch.equal, mine, theirs)) else OTHER_BITS
    at_the_end = map(Difference, ("the block", "attention"), distances(ours, stock, given()), limits)
    for place, found, limit in [*at_the_end, *layer_differences]:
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
