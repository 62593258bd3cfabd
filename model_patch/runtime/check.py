"""The first-use check: our output against ComfyUI's own, on the user's card, weights and ComfyUI."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from ...kernels.backend import Refusal, is_out_of_memory
from ..host import overrides
from ..host.sampling import is_cancel
from ..host.version import UPDATE
from ..linear.decision import Decision
from ..linear.formats import recognise
from .context import RunContext

Outputs = Sequence[Tensor]

# The largest difference allowed, as a share of what the checked blocks add to their input. Rounding alone gives
# about 0.005 in 16 bits and 0.05 in 8. A dropped or misplaced step gives 0.3 or more.
TOLERANCE_16_BIT = 0.03
TOLERANCE_8_BIT = 0.2


def distance(ours: Tensor, stock: Tensor, given: Tensor) -> float:
    """Leaves out the last bit of each value: in a residual channel near 10**7 that bit outweighs a whole block."""
    excess = (ours - stock).abs_().sub_(stock.abs(), alpha=torch.finfo(stock.dtype).eps).clamp_(min=0)
    sizes = [torch.linalg.vector_norm(x, dtype=torch.float32).item() for x in (excess, stock - given)]
    return float(sizes[0] / max(sizes[1], 1e-30))


def first_use(
    context: RunContext,
    key: Hashable,
    linears: Sequence[Decision],
    given: Callable[[], Outputs],
    ours: Callable[[], Outputs],
    stock: Callable[[], Outputs],
) -> Outputs | Refusal:
    """Runs both, and records the verdict under `key`. Returns our outputs if they stand.

    `given` returns what the outputs would be if the checked blocks added nothing. All three callables must return
    tensors that the others leave alone.
    """
    verdicts, eight_bit = context.state.verdicts, any(linear.rounds_to_8_bits for linear in linears)
    try:
        with context.report.withheld() as tally:
            outputs = ours()
    except Exception as error:
        if is_out_of_memory(error) or is_cancel(error):
            raise
        stock()  # if the input is at fault, this raises the error that the user would get without us
        failure = verdicts[key] = Refusal(f"the fast block failed ({error!r})", UPDATE)
        return failure

    # Stock's 8-bit product clips large inputs and ours does not, so the yardstick is its 16-bit one.
    originals = [linear.original for linear in linears] if eight_bit else []
    clipping = [layer for layer in originals if (format := recognise(layer)) and format.stock_input]
    with context.checking():
        with overrides.multiplied_in_16_bits(clipping):
            expected = stock()
        if all(bool(x.isfinite().all()) for x in expected):  # else there is nothing to judge by
            # A LoRA on an 8-bit layer is rounded only after the call that loads it, so a second try may agree.
            verdict = _verdict(context, outputs, expected, given(), eight_bit)
            verdicts[key] = verdict and _verdict(context, ours(), expected, given(), eight_bit)
    if refusal := verdicts.get(key):
        return refusal
    context.report.add(tally)
    return outputs


def _verdict(context: RunContext, ours: Outputs, stock: Outputs, given: Outputs, eight_bit: bool) -> Refusal | None:
    if context.policy.mode == "exact":
        same = all(torch.equal(a, b) for a, b in zip(ours, stock, strict=True))
        return None if same else Refusal("the first-use check found bits that differ from stock's", UPDATE)
    tolerance = TOLERANCE_8_BIT if eight_bit else TOLERANCE_16_BIT
    for outputs in zip(ours, stock, given, strict=True):
        if not (found := distance(*outputs)) <= tolerance:  # written so that NaN fails
            return Refusal(f"the first-use check found a difference of {found:.1%} from stock", UPDATE)
    return None
