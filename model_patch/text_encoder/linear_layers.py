"""The encoder's linear layers: which of them the fast block takes, and their products. Inputs stay in 16 bits."""

from dataclasses import replace

import torch
from torch import Tensor

from ...kernels.backend import Refusal
from ...kernels.text_linear import COLUMNS, DEPTH
from ..host.cloning import memo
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
            found = decide(self._policy, layer, Role.TEXT, patched, dynamic=False)
            ours = isinstance(found.format, Dense | Fp8) and not found.why_called
            few_rows = found.few_rows and not (layer.out_features % COLUMNS or layer.in_features % DEPTH)
            self._decisions[key] = replace(found, input_format=None, few_rows=few_rows) if ours else OTHER_FORMAT
        return self._decisions[key]

    def apply(self, linear: Decision, x: Tensor, out: Tensor, bias_out: Tensor | None = None) -> None:
        """With `bias_out`, the bias is copied there instead of being added."""
        assert linear.format is not None
        if linear.layer in self._patched:
            self._load_as_stock(linear)
        with linear.format.fetch(linear.layer, out, False) as weight:
            if bias_out is not None:
                bias_out.zero_() if weight.bias is None else bias_out.copy_(weight.bias)
                weight = weight._replace(bias=None)
            # A bias would be another kernel to compile, for small pictures alone.
            few_rows = linear.few_rows and x.shape[1] <= FEW_ROWS and weight.bias is None
            linear.format.multiply(self._matmuls, Product(x, out, False, None, few_rows), linear.layer, weight)

    def _load_as_stock(self, linear: Decision) -> None:
        """Dynamic VRAM adds a LoRA in the type of the call that loads it, and the input CLIP shares the result."""
        assert linear.format is not None
        with Pinned([linear.source], self._fp32.device) as pinned:
            if pinned.addresses is None and not pinned.streamed:
                with linear.format.fetch(linear.layer, self._fp32, False):
                    pass
