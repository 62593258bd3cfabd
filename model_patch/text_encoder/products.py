"""The encoder's linear layers: which of them the fast block takes, and their products. Inputs stay in 16 bits."""

from dataclasses import replace

import torch
from torch import Tensor

from ...kernels.backend import Refusal
from ..host.residency import Pinned
from ..host.types import Layer
from ..linear.decision import Decision, decide
from ..linear.formats.dense import Dense
from ..linear.formats.fp8 import Fp8
from ..linear.formats.protocol import Role
from ..linear.matmul import Matmuls, Product
from ..runtime.context import RunContext

FEW_ROWS = 512  # beyond this, widening an fp8 weight once costs less than decoding it for each tile of rows
OTHER_FORMAT = Refusal(
    "the encoder's weights are neither bf16 nor fp8, so it keeps its own layers",
    "Load the encoder from a bf16 or scaled fp8 file.",
)


def decision_for(context: RunContext, layer: Layer, patched: bool) -> Decision | Refusal:
    decision = decide(context.policy, layer, Role.TEXT, patched, dynamic=False)
    if decision.why_called or not isinstance(decision.format, Dense | Fp8):
        return OTHER_FORMAT
    return replace(decision, input_format=None)


class Products:
    def __init__(self, context: RunContext, patched: set[Layer]) -> None:
        self._matmuls = Matmuls(context.ops, context.report, context.arena, stock_arithmetic=False)
        self._patched, self._fp32 = patched, torch.empty(0, dtype=torch.float32, device=context.device)

    def apply(self, linear: Decision, x: Tensor, out: Tensor, bias_out: Tensor | None = None) -> None:
        """With `bias_out`, the bias is copied there instead of being added."""
        assert linear.format is not None
        if linear.layer in self._patched:
            self._load_as_stock(linear)
        with linear.format.fetch(linear.layer, out, False) as weight:
            if bias_out is not None:
                bias_out.zero_() if weight.bias is None else bias_out.copy_(weight.bias)
                weight = weight._replace(bias=None)
            # Only the vision tower still has a bias here. For its rows that is not worth compiling another kernel.
            few_rows = linear.few_rows and x.shape[1] <= FEW_ROWS and weight.bias is None
            linear.format.multiply(self._matmuls, Product(x, out, False, None, few_rows), linear.layer, weight)

    def _load_as_stock(self, linear: Decision) -> None:
        """Dynamic VRAM adds a LoRA in the type of the call that loads it, and the input CLIP shares the result."""
        assert linear.format is not None
        with Pinned([linear.source], self._fp32.device) as pinned:
            if pinned.addresses is None and not pinned.streamed:
                with linear.format.fetch(linear.layer, self._fp32, False):
                    pass
