"""The encoder's linear layers: which of them the fast block takes, and their products. Inputs stay in 16 bits."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...kernels.backend import Refusal
from ...kernels.text_linear import COLUMNS, DEPTH
from ..host.cloning import memo
from ..host.residency import Pinned
from ..host.types import Layer
from ..linear.decision import Decision, decide
from ..linear.formats.protocol import Role
from ..linear.matmul import Matmuls, Product
from ..runtime.context import RunContext
from .int8 import WeightOnlyInt8

FEW_ROWS = 512  # beyond this, widening an 8-bit weight once costs less than decoding it for each tile of rows
OTHER_FORMAT = Refusal(
    "the encoder's weights are not bf16, fp8 or int8, so it keeps its own layers",
    "Load the encoder from a bf16, scaled fp8 or int8 file.",
)


class LinearLayers:
    def __init__(self, context: RunContext) -> None:
        self._policy, self._patches = context.policy, context.patcher.patches
        self._matmuls = Matmuls(context.ops, context.report, context.arena, stock_arithmetic=False)
        self._fp32 = torch.empty(0, dtype=torch.float32, device=context.device)
        self._patched: set[Layer] = set()
        # Deciding takes about as long as a short prompt's products, so the results stay with the CLIP.
        self._decisions: dict[object, Decision | Refusal] = memo(context.patcher).setdefault("decisions", {})

    def decision(self, name: str, layer: Layer) -> Decision | Refusal:
        """`name` is the layer's in the patches."""
        if patched := f"{name}.weight" in self._patches or f"{name}.bias" in self._patches:
            self._patched.add(layer)
        key = (layer, type(layer), patched, self._policy)
        if key not in self._decisions:
            self._decisions[key] = self._decide(layer, patched)
        return self._decisions[key]

    def _decide(self, layer: Layer, patched: bool) -> Decision | Refusal:
        if int8 := WeightOnlyInt8.recognise(layer, False):
            found = Decision(layer, Role.TEXT, int8, few_rows=True, rounds_to_8_bits=patched)
        else:
            found = decide(self._policy, layer, Role.TEXT, patched, dynamic=False)
            if found.why_own_forward or not (found.format and found.format.supports_encoder):
                return OTHER_FORMAT
        few_rows = found.few_rows and not (layer.out_features % COLUMNS or layer.in_features % DEPTH)
        return replace(found, input_format=None, few_rows=few_rows)

    def apply(
        self,
        linear: Decision,
        x: Tensor,
        out: Tensor,
        spans: Sequence[slice],
        gelu: bool = False,
        bias_out: Tensor | None = None,
    ) -> None:
        """Each span of rows is a product of its own. With `bias_out`, the bias is copied there and not added."""
        assert linear.format is not None
        if linear.layer in self._patched:
            self._load_as_stock(linear)
        with linear.format.fetch(linear.layer, out, False) as weight:
            if bias_out is not None:
                bias_out.zero_() if weight.bias is None else bias_out.copy_(weight.bias)
                weight = weight._replace(bias=None)
            for span in spans:
                # A bias would be another kernel to compile, for small pictures alone.
                few_rows = linear.few_rows and span.stop - span.start <= FEW_ROWS and weight.bias is None
                product = Product(x[:, span], out[:, span], gelu, None, few_rows)
                linear.format.multiply(self._matmuls, product, linear.layer, weight)

    def _load_as_stock(self, linear: Decision) -> None:
        """Dynamic VRAM adds a LoRA in the type of the call that loads it, and the input CLIP shares the result."""
        assert linear.format is not None
        with Pinned([linear.source], self._fp32.device) as pinned:
            if pinned.addresses is None and not pinned.streamed:
                with linear.format.fetch(linear.layer, self._fp32, False):
                    pass
