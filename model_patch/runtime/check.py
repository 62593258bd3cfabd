"""The first-use check: our output against the host's own, on the user's card, weights and ComfyUI."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager

import comfy.model_management
import torch
from torch import Tensor

from ...kernels.backend import Refusal, is_out_of_memory
from ...kernels.dispatch import Tally
from ..host.layers import Layer, storage
from ..host.overrides import overriding
from ..host.version import UPDATE
from .context import Plan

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


def _unclamped(layers: Sequence[Layer]) -> AbstractContextManager[None]:
    """A weight function makes stock multiply in 16 bits. Its own 8-bit path clips large inputs, and ours must not."""
    quantizing = [layer for layer in layers if (stored := storage(layer)) and stored.stock_format]
    return overriding("weight_function", [(layer, layer.weight_function or [lambda w: w]) for layer in quantizing])


def first_use(
    plan: Plan,
    kind: Hashable,
    given: Callable[[], Outputs],
    ours: Callable[[], Outputs],
    stock: Callable[[], Outputs],
    layers: Sequence[Layer],
    eight_bit: bool,
) -> Outputs | Refusal:
    """Runs both and records the verdict on `kind`. Returns our outputs if they stand.

    `given` returns what the outputs would be if the checked blocks added nothing. All three callables must return
    tensors that the others leave alone. `layers` are the host's.
    """
    tally: Tally = Counter()
    try:
        with plan.ops.counting_into(tally):
            outputs = ours()
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, comfy.model_management.InterruptProcessingException):
            raise
        stock()  # if the input is at fault, this raises the error that the user would get without us
        failure = plan.engine.verdicts[kind] = Refusal(f"the fast block failed ({error!r})", UPDATE)
        return failure

    with plan.checking():
        with _unclamped([] if plan.stock_arithmetic or not eight_bit else layers):
            expected = stock()
        if all(bool(x.isfinite().all()) for x in expected):  # else there is nothing to judge by
            # A LoRA on an 8-bit layer is rounded only after the call that loads it, so a second try may agree.
            verdict = _verdict(plan, outputs, expected, given(), eight_bit)
            plan.engine.verdicts[kind] = verdict and _verdict(plan, ours(), expected, given(), eight_bit)
    if refusal := plan.engine.verdicts.get(kind):
        return refusal
    plan.ops.add(tally)
    return outputs


def _verdict(plan: Plan, ours: Outputs, stock: Outputs, given: Outputs, coarse: bool) -> Refusal | None:
    if plan.settings.mode == "exact":
        same = all(torch.equal(a, b) for a, b in zip(ours, stock, strict=True))
        return None if same else Refusal("the first-use check found bits that differ from stock's", UPDATE)
    tolerance = TOLERANCE_8_BIT if coarse else TOLERANCE_16_BIT
    for outputs in zip(ours, stock, given, strict=True):
        if not (found := distance(*outputs)) <= tolerance:  # written so that NaN fails
            return Refusal(f"the first-use check found a difference of {found:.1%} from stock", UPDATE)
    return None
