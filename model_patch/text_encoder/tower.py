"""The decoder or the vision tower for one encoding: its blocks, and what ComfyUI's loop calls in their place."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ...kernels import compiling
from ...kernels.backend import Refusal
from ..host.encoder_blocks import DECODER, VISION, Design, is_patched_at_each_fetch, read_block
from ..host.modules import layer_at
from ..host.prefetch import unrecorded
from ..host.sampling import stop_if_cancelled
from ..host.version import UPDATE
from ..linear.decision import Decision
from ..runtime.blocks import GRADIENTS, Block, Stage
from ..runtime.check import Outputs, Trial, first_use, inputs_of
from ..runtime.context import RunContext
from ..runtime.guard import must_pass
from . import block as fast_block
from .attention import Attention, Masked, within
from .block import Buffers, Layers
from .linear_layers import FEW_ROWS, LinearLayers

OTHER_INPUT = Refusal("the encoder's block was given a batch, a cache or a type that the fast block does not take")
UNCHECKED = Refusal("the first-use check cannot run on a streamed layer with a LoRA in this ComfyUI", UPDATE)


class TowerRefusedError(Exception):
    """The encoding has to start again, with stock's blocks in this tower."""

    def __init__(self, design: Design, refusal: Refusal) -> None:
        super().__init__(refusal.reason)
        self.design, self.refusal = design, refusal


class Call(NamedTuple):
    """The arguments of a block, in the form that both towers share."""

    x: Tensor
    cos: Tensor
    sin: Tensor
    pattern: Tensor | None  # what says which rows attend to which


class Tower:
    design: ClassVar[Design]

    def __init__(self, context: RunContext, name: str, network: nn.Module) -> None:
        """Raises TowerRefusedError unless we can run every block."""
        self._context = context
        self._linears = LinearLayers(context)
        modules = layer_at(network, self.design.blocks).children()
        prefix = f"{name}.{self.design.blocks}"
        self._blocks = [self._bind(f"{prefix}.{number}", number, module) for number, module in enumerate(modules)]
        # These hold for one pass through the tower.
        self._buffers: Buffers
        self._stream: Tensor | None = None
        self._cos: Tensor | None = None
        self._attentions: dict[int, tuple[Tensor | None, Attention]] = {}

    @property
    def forwards(self) -> list[tuple[nn.Module, Callable[..., object]]]:
        return [(block.module, partial(self._forward, block)) for block in self._blocks]

    def _read(self, *args: Any, **kwargs: Any) -> Call:
        """Has the signature of ComfyUI's block, so an argument that we do not know is an error."""
        raise NotImplementedError

    def _attention(self, pattern: Tensor | None) -> Attention:
        raise NotImplementedError

    def _result(self, x: Tensor) -> object:
        return x

    def _bind(self, name: str, number: int, module: nn.Module) -> Block[Layers]:
        parts = read_block(module, self.design)
        if isinstance(parts, Refusal):
            raise TowerRefusedError(self.design, parts)
        linears: list[Decision] = []
        for part, layer in zip(self.design.linears, parts.linears, strict=True):
            decision = self._linears.decision(f"{name}.{part}", layer)
            if isinstance(decision, Refusal):
                raise TowerRefusedError(self.design, decision)
            linears.append(decision)
        *qkv, out, gate, up, down = linears
        layers = Layers(qkv, out, gate, up, down, parts.norms, parts.heads)
        constants = (self.design.blocks, *(norm.eps for norm in parts.norms))
        return Block.of(self._context, number, module, layers, Stage.of(qkv), Stage.of(linears[-4:]), constants)

    def _forward(self, block: Block[Layers], *args: Any, **kwargs: Any) -> object:
        stop_if_cancelled()
        try:
            with unrecorded():
                call = self._read(*args, **kwargs)
                refusal = self._run(block, call, lambda: type(block.module).forward(block.module, *args, **kwargs))
        except Exception as error:
            if must_pass(error) or isinstance(error, TowerRefusedError):
                raise
            refusal = Refusal(f"the fast block failed ({error!r})", UPDATE)
        if refusal is not None:
            raise TowerRefusedError(self.design, refusal)
        assert self._stream is not None
        return self._result(self._stream.clone() if block is self._blocks[-1] else self._stream)

    def _run(self, block: Block[Layers], call: Call, stock: Callable[[], Any]) -> Refusal | None:
        """Between blocks ComfyUI's loop holds a view of the arena, and hands it back."""
        if call.x is not self._stream:
            if call.x.requires_grad:
                return GRADIENTS
            if call.x.dtype != torch.float32 or call.x.shape[:-2].numel() != 1:
                return OTHER_INPUT
            self._begin(block, call.x)
        buffers = self._buffers
        if call.cos is not self._cos:
            self._cos, pairs = call.cos, block.layers.heads.width // 2
            halves = [table.reshape(buffers.length, -1)[:, :pairs] for table in (call.cos, call.sin)]
            buffers.rope[: buffers.length] = torch.cat(halves, -1)
        if id(call.pattern) not in self._attentions:
            self._attentions[id(call.pattern)] = call.pattern, self._attention(call.pattern)
        attention = self._attentions[id(call.pattern)][1]
        run = partial(fast_block.forward, self._context, self._linears, block, buffers, attention)
        kind = (block.layout, isinstance(attention, Masked), call.cos.ndim, buffers.rows <= FEW_ROWS)
        if refusal := self._check(kind, block, run, stock):
            return refusal
        run()
        return None

    def _begin(self, block: Block[Layers], x: Tensor) -> None:
        self._buffers = Buffers(self._context, block.layers, x.shape[-2])
        self._stream = self._buffers.stream[0, : x.shape[-2]].view_as(x).copy_(x)
        self._cos = None
        self._attentions.clear()

    def _check(
        self, kind: Hashable, block: Block[Layers], run: Callable[[], None], stock: Callable[[], Any]
    ) -> Refusal | None:
        """The first block that meets each kind of input is held against ComfyUI's own, on that very input."""
        if kind in self._context.state.verdicts:
            return self._context.state.verdicts[kind]
        if any(is_patched_at_each_fetch(linear.layer) for linear in block.linears):
            return UNCHECKED
        stream, buffers = self._stream, self._buffers
        assert stream is not None
        given = stream.clone()

        def ours() -> Outputs:
            with compiling.in_place_of_launches(self._context.device):
                run()
            stream.copy_(given)
            run()
            outputs = Outputs([stream.clone()], [buffers.attended[: buffers.length].flatten().float()])
            stream.copy_(given)
            return outputs

        def theirs() -> Outputs:
            with inputs_of([block.layers.out.layer]) as (attended,):
                result = stock()
            return Outputs([result[0] if isinstance(result, tuple) else result], [attended[0].flatten()])

        return first_use(self._context, kind, block.linears, lambda: Trial(lambda: [given], ours, theirs))


class Decoder(Tower):
    design = DECODER

    def _read(
        self,
        x: Tensor,
        attention_mask: Tensor | None,
        freqs_cis: tuple[Tensor, ...],
        optimized_attention: object = None,
        past_key_value: object = None,
    ) -> Call:
        if past_key_value is not None:
            raise TowerRefusedError(self.design, OTHER_INPUT)
        return Call(x, freqs_cis[0], freqs_cis[1], attention_mask)

    def _attention(self, pattern: Tensor | None) -> Attention:
        return Masked(pattern)

    def _result(self, x: Tensor) -> object:
        return x, None


class Vision(Tower):
    design = VISION

    def _read(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        cu_seqlens: Tensor,
        optimized_attention: object = None,
    ) -> Call:
        return Call(hidden_states, *position_embeddings, cu_seqlens)

    def _attention(self, pattern: Tensor | None) -> Attention:
        assert pattern is not None
        return within(pattern, self._context.device)
