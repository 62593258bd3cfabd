"""What one run does on one module tree: the choices that are made once, so that the blocks need not branch."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from ...kernels import probes
from ...kernels.backend import Refusal, card, vendor_refusal
from ...kernels.dispatch import Dispatcher
from ..graphs.store import Outcome
from ..host.layers import Copy, Layer, Storage, has_functions, storage, stored_dtype
from ..host.modules import is_plain
from ..host.version import Patcher
from ..linear import decision as precision
from ..linear.decision import Role
from ..linear.matmul import Linear, Products
from ..report import features
from ..settings import Settings
from .placement import is_patched
from .state import Engine

REPLACED = Refusal(
    "a linear layer has its own forward, such as a bypass LoRA's", "Load LoRAs with the ordinary Load LoRA node."
)
FOREIGN = Refusal(
    "a linear layer has a format that only its own code reads, such as GGUF or nvfp4",
    "A bf16, fp8 or int8 convrot file runs wholly on the fast path.",
)
AS_STOCK = Refusal("stock's own 8-bit layers run, to keep its arithmetic", "Use mode fast with native_kernels on.")
REPATCHED = Refusal(
    "ComfyUI patches the weights during the run, as it does for hook LoRAs and for offloading without dynamic VRAM",
    "Use ordinary LoRAs, and leave dynamic VRAM on.",
)
SEVERAL_CARDS = Refusal("capture is not safe while other cards' threads run", "Run one ComfyUI for each card.")


class Stage(NamedTuple):
    """The layers whose weights one graph reads."""

    modules: list[Layer]
    opaque: Refusal | None

    @classmethod
    def of(cls, layers: Sequence[Linear], norms: Sequence[Layer] = ()) -> "Stage":
        opaque = next((layer.opaque for layer in layers if layer.opaque), None)
        return cls([*(layer.module for layer in layers), *norms], opaque)


class Plan:
    def __init__(
        self,
        settings: Settings,
        patcher: Patcher,
        engine: Engine,
        dtype: torch.dtype,
        copies: dict[str, Copy],
        alone: bool,
        on_fallback: Callable[[str, Refusal], None],
    ) -> None:
        self.settings, self.patcher, self.engine, self.dtype = settings, patcher, engine, dtype
        self.device, self.arena = engine.device, engine.arena
        self.ops = Dispatcher(features.left_out(settings), engine.broken, on_fallback)
        self.captures = 0
        self.attended: set[Hashable] = set()  # shapes that attention has been through a whole forward with
        self.notes: list[str] = []
        self._copies, self._checking = copies, False
        self._graph_refusal = vendor_refusal(self.device) or (None if alone else SEVERAL_CARDS)

        self.unavailable = probes.native_refusal(self.device, dtype) if settings.native_kernels else None
        if self.unavailable:
            self.ops.broken = dict.fromkeys(features.TRITON, self.unavailable)
        # Without our kernels every mode gives stock's very bits.
        self.stock_arithmetic = settings.mode == "exact" or not settings.native_kernels or bool(self.unavailable)
        if self.stock_arithmetic:
            self.ops.off = dict.fromkeys(("fused_gelu", "attention"), "it goes with the native kernels") | self.ops.off
        elif not card(self.device).hopper:
            self.ops.off["attention"] = "ComfyUI's own back end is kept; others are measured on Hopper cards only"
        self.products = Products(self.ops, self.arena, self.stock_arithmetic)
        # All that decides which kernels a block launches, besides its layers and shapes.
        self.signature = (settings.mode, settings.fuse_text_qkv, settings.native_kernels, self.unavailable, dtype)

    def linear(self, name: str, layer: Layer, role: Role, short: bool = False) -> Linear:
        """`short` asks for the text kernel on a 16-bit weight too. An 8-bit text weight always takes it."""
        wanted = self.settings.mode == "8bit" and role is Role.IMAGE
        stored = storage(layer)
        opaque = FOREIGN if stored is None else self._opaque(layer, stored)
        if opaque or stored is None:
            return Linear(layer, opaque=opaque, shortfall=(self.unavailable or opaque) if wanted else None)
        if self.stock_arithmetic:
            return Linear(layer, shortfall=self.unavailable if wanted else None)
        short = role is Role.TEXT and (short or stored.eight_bit)
        patched = is_patched(self.patcher, name)
        format, copy = precision.choose(self.settings.mode, stored, role, patched, card(self.device))
        coarse = bool(format or stored.stock_format or (patched and stored.eight_bit))
        if copy and name in self._copies:
            return Linear(self._copies[name], format, short, coarse=True)
        if copy or (format and has_functions(layer)):
            return Linear(layer, None, short, shortfall=REPATCHED if wanted else None, coarse=coarse)
        # Rounding a streamed layer's LoRA where stock does not would give a worse picture than stock's.
        unrounded = patched and stored.eight_bit and not stored.stock_format
        return Linear(layer, format, short, coarse=coarse, unrounded=unrounded)

    def _opaque(self, layer: Layer, stored: Storage) -> Refusal | None:
        if not is_plain(layer):
            return REPLACED
        if self.stock_arithmetic and not stored.stock_is_dense:
            return AS_STOCK
        types = [stored.dtype, *([] if layer._parameters.get("bias") is None else [stored_dtype(layer, "bias")])]
        if any(dtype != self.dtype and dtype.itemsize > 1 for dtype in types):
            return Refusal("the weights are stored in another type than the model computes in")
        return None

    def replay(self, key: Hashable, stage: Stage, work: Callable[[], None]) -> Outcome:
        """Runs part of a block, as a graph where it can."""
        refusal = self._graph_refusal or stage.opaque
        if refusal or self._checking or "cuda_graph" in self.ops.off:
            work()
            return Outcome(refusal=refusal)
        return self.engine.graphs.run((self.signature, key), stage.modules, work, self.ops, self._has_room)

    def count_block(self, *stages: Outcome) -> None:
        self.ops.count("block")
        self.captures += any(stage.captured for stage in stages)
        refusal = next((stage.refusal for stage in stages if stage.refusal), None)
        if refusal is AS_STOCK and not self.unavailable:
            self.ops.off.setdefault("cuda_graph", AS_STOCK.reason)
        elif refusal or all(stage.replayed for stage in stages):
            self.ops.count("cuda_graph", refusal)

    @contextmanager
    def checking(self) -> Iterator[None]:
        """What runs inside is neither counted nor captured, and has no bearing on what follows."""
        saved = self._checking, self.attended
        self._checking, self.attended = True, set(self.attended)
        try:
            with self.ops.counting_into(Counter()):
                yield
        finally:
            self._checking, self.attended = saved

    def _has_room(self) -> bool:
        return torch.cuda.mem_get_info(self.device)[0] > 2 * self.arena.size + 2**30
