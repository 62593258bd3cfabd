"""What the families' blocks share: each is bound to its layers once, and runs as two graphs around attention."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

from torch import nn

from ...kernels.advice import UPDATE
from ...kernels.backend import Refusal
from ..graphs.store import Outcome
from ..host.modules import UNPATCH, layer_at, source_of, structure_refusal
from ..host.parts import BlockSpec, Parts, parts_refusal
from ..host.patchers import swapped_names
from ..host.residency import Pinned, WeightSource
from ..host.types import Layer
from ..linear.apply import why_own_forward
from ..linear.decision import AS_STOCK, Decision
from ..linear.formats.protocol import Role
from ..linear.slots import can_use_a_slot
from ..report.counters import BLOCK, STREAMED_BYTES
from .attention import head_count
from .context import RunContext

Layers = TypeVar("Layers")
GRADIENTS = Refusal("gradients are wanted, and the fast block has none")
TWO_EPSILONS = Refusal("the norms of Q and K differ in epsilon", UNPATCH)


class Stage(NamedTuple):
    """The weights that one graph reads."""

    linears: Sequence[Decision]
    sources: list[WeightSource]
    why_own_forward: Refusal | None  # code that is not ours cannot be captured

    @classmethod
    def of(cls, linears: Sequence[Decision], norms: Sequence[Layer] = ()) -> "Stage":
        return cls(
            linears, [*(linear.source for linear in linears), *map(WeightSource, norms)], why_own_forward(linears)
        )

    @property
    def norms(self) -> list[WeightSource]:
        return self.sources[len(self.linears) :]


@dataclass(frozen=True)
class Block(Generic[Layers]):
    number: int
    module: nn.Module
    layers: Layers  # as the family arranges them
    before: Stage  # attention
    after: Stage
    layout: int  # blocks with one layout launch the same kernels

    @classmethod
    def of(
        cls,
        context: RunContext,
        number: int,
        module: nn.Module,
        layers: Layers,
        before: Stage,
        after: Stage,
        constants: Hashable = (),
    ) -> "Block[Layers]":
        """`constants` are the numbers that the kernels take from the modules, and that a graph would freeze."""
        layout = (constants, *(linear.layout for linear in (*before.linears, *after.linears)))
        return cls(number, module, layers, before, after, context.state.layout_id(layout))

    @cached_property
    def linears(self) -> list[Decision]:
        return [*self.before.linears, *self.after.linears]

    @cached_property
    def sources(self) -> list[WeightSource]:
        return [*self.before.sources, *self.after.sources]


def layer_name(number: int, name: str) -> str:
    return f"transformer_blocks.{number}.{name}"


def block_number(layer_name: str) -> int:
    return int(layer_name.split(".")[1])


def find_layers(module: nn.Module, names: Iterable[str]) -> list[Layer] | Refusal:
    try:
        return [layer_at(module, name) for name in names]
    except KeyError as error:
        return Refusal(f"ComfyUI's block has no {error}", UPDATE)


def unknown_parts(
    context: RunContext, module: nn.Module, parts: Parts, head_norms: Iterable[Sequence[Layer]]
) -> Refusal | None:
    """`head_norms` are the pairs for Q and K, which one launch serves."""
    network = context.network
    shape = (network.inner_dim, head_count(network))
    model = BlockSpec(source_of(network).__name__, *shape, context.device, context.policy.dtype)
    return parts_refusal(module, parts, model) or next((TWO_EPSILONS for q, k in head_norms if q.eps != k.eps), None)


def bind_linears(
    context: RunContext,
    number: int,
    module: nn.Module,
    forward: object,
    roles: Mapping[str, Role],
    also_called: Iterable[nn.Module | None],
) -> list[Decision] | Refusal:
    """The decisions for a block's linear layers, unless another pack has changed something that we would run past.

    The linear layers and `also_called` may be anything, since we can call those as they are.
    """
    layers = find_layers(module, roles)
    if isinstance(layers, Refusal):
        return layers
    swapped = swapped_names(context.patcher, f"transformer_blocks.{number}")
    source = source_of(context.network).__name__
    return structure_refusal(module, forward, {*layers, *also_called}, source, swapped) or [
        context.decision(layer_name(number, name), layer, role)
        for (name, role), layer in zip(roles.items(), layers, strict=True)
    ]


@contextmanager
def on_card(context: RunContext, block: Block[Layers]) -> Iterator[bool]:
    """Pins a block's weights, once for all that is launched inside. Those of a block that streams are put in a slot.

    Yields whether the block streams without one, and so layer by layer.
    """
    outer = context.pinned
    if outer is not None and (outer.addresses is not None or context.state.slots.weights):
        yield False
        return
    with ExitStack() as held:
        context.pinned = _pin(context, block, held)
        try:
            yield context.pinned.streamed and not context.state.slots.weights
        finally:
            context.pinned = outer


def _pin(context: RunContext, block: Block[Layers], held: ExitStack) -> Pinned:
    slots, linears, dtype = context.state.slots, block.linears, context.policy.dtype
    if context.loader and block.number:  # by now the run holds its tables and its scratch memory
        context.loader.claim_room()
    pinned = held.enter_context(Pinned(block.sources, context.device))
    if pinned.addresses is not None or not (context.uses_graphs and all(map(can_use_a_slot, linears))):
        return pinned
    size = sum(linear.format.size(linear.layer) for linear in linears if linear.format)
    context.report.count(STREAMED_BYTES, calls=size)
    if not pinned.streamed:
        slots.load(block.number, linears, dtype)
        return held.enter_context(Pinned(block.sources, context.device))
    held.close()
    context.report.count("streaming")
    held.enter_context(slots.holding(block.number, linears, dtype))
    pinned = held.enter_context(Pinned([*block.before.norms, *block.after.norms], context.device))
    if pinned.addresses is not None:
        pinned.addresses += slots.addresses
    return pinned


def run_block(
    context: RunContext,
    block: Block[Layers],
    shapes: Hashable,
    project: Callable[[], None],
    attend: Callable[[], None],
    feed_forward: Callable[[], None],
) -> None:
    """`shapes` settles where the block's buffers lie in the arena.

    Attention stays between the two graphs. It allocates, which is unsafe to capture under dynamic VRAM; it is
    where users plug in code of their own; and only it needs the prompt's true length.
    """
    key = (context.policy, block.number, block.layout, shapes)
    before = run_stage(context, (key, "before"), block.before, project)
    attend()
    after = run_stage(context, (key, "after"), block.after, feed_forward)

    report, refusal = context.report, before.refusal or after.refusal
    report.count(BLOCK)
    if before.captured or after.captured:
        report.count_capture()
    if refusal is AS_STOCK and not context.policy.why_no_kernels:  # the user's choice, and so no fallback
        report.leave_out(["cuda_graph"], AS_STOCK.reason, overrule=False)
    elif refusal or (before.replayed and after.replayed):
        report.count("cuda_graph", refusal)


def run_stage(context: RunContext, key: Hashable, stage: Stage, work: Callable[[], None]) -> Outcome:
    refusal = context.why_no_graphs or stage.why_own_forward
    if refusal or context.is_checking or not context.uses_graphs:
        work()
        return Outcome(refusal=refusal)
    with nullcontext(context.pinned) if context.pinned else Pinned(stage.sources, context.device) as pinned:
        in_slot = bool(context.state.slots.weights)  # such a call may take other buffers than a resident one
        return context.state.graphs.run((key, in_slot), pinned, work, context)
