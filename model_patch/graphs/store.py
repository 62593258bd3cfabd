"""Replays stages of a block as CUDA graphs. A stage runs eagerly once, is captured on its second call, and replays."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

import torch

from ...kernels.backend import Refusal
from ...kernels.dispatch import Dispatcher
from ..host.residency import Pinned, Source
from ..report.counters import Report, Tally
from .capture import CaptureError, Recorder

KEPT = 720  # graphs carried into a new run: six shapes of the 20B model
MOST = 1440
STREAMED = Refusal(
    "some weights do not fit on the card, and stream in at every step",
    "Use an 8-bit file or mode 8bit, or free some VRAM.",
)
CROWDED = Refusal("too little VRAM is free to capture PyTorch's own operations safely", "Turn native_kernels on.")
FULL = Refusal(f"this run has more shapes than {MOST} graphs can cover")


class Caller(Protocol):
    """The run that a stage belongs to."""

    @property
    def ops(self) -> Dispatcher: ...

    @property
    def report(self) -> Report: ...

    def has_room_to_allocate(self) -> bool: ...


class Outcome(NamedTuple):
    replayed: bool = False
    captured: bool = False
    refusal: Refusal | None = None


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    tally: Tally  # the calls that one replay stands for


class GraphStore:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._recorder: Recorder | None = None
        self._graphs: dict[Hashable, _Graph] = {}
        self._allocates: dict[Hashable, bool] = {}  # for each stage that has run: whether it allocates memory
        self._failure: Refusal | None = None
        self._may_branch = False

    def __len__(self) -> int:
        return len(self._graphs)

    @property
    def overgrown(self) -> bool:
        return max(len(self._graphs), len(self._allocates)) > KEPT

    def run(self, key: Hashable, sources: Sequence[Source], work: Callable[[], None], caller: Caller) -> Outcome:
        """`work` may touch only the arena and the weights of `sources`, and `key` must settle all that it launches."""
        with Pinned(sources, self._device) as pinned:
            refusal = STREAMED if pinned.streamed else self._failure
            if pinned.addresses is not None and key in self._allocates and refusal is None:
                captured = (key, pinned.addresses) not in self._graphs
                if captured:
                    refusal = self._capture(key, pinned.addresses, work, caller)
                if refusal is None:
                    graph, tally = self._graphs[key, pinned.addresses]
                    graph.replay()
                    caller.report.add(tally)
                    return Outcome(True, captured)
        with caller.ops.tracing() as steps:
            work()
        if not pinned.streamed:  # streamed weights may take another path, and so be no rehearsal for a capture
            self._allocates[key] = any(step.allocates for step in steps)
        return Outcome(refusal=refusal)

    def _capture(self, key: Hashable, addresses: Hashable, work: Callable[[], None], caller: Caller) -> Refusal | None:
        if len(self._graphs) >= MOST:
            return FULL
        # When an allocation finds no room, dynamic VRAM evicts weights, and that breaks a capture.
        if self._allocates[key] and not caller.has_room_to_allocate():
            return CROWDED
        self._recorder = self._recorder or Recorder(self._device)
        self._may_branch = not self._allocates[key]
        try:
            with caller.report.withheld() as tally:
                self._graphs[key, addresses] = _Graph(self._recorder.record(work), tally)
        except CaptureError as error:
            self._failure = Refusal(f"graph capture failed ({error})", "Turn cuda_graphs off in Qwen Speed Mode.")
        finally:
            self._may_branch = False
        return self._failure

    def branch(self) -> AbstractContextManager[None]:
        """In a capture, what is launched inside will run beside the rest of the stage. Elsewhere it runs in turn."""
        return self._recorder.branch() if self._recorder and self._may_branch else nullcontext()

    def drop(self) -> None:
        """Graphs hold the addresses of buffers, so they must go when one moves."""
        self._graphs.clear()
        if self._recorder is not None:
            self._recorder.close()
            self._recorder = None

    def clear(self) -> None:
        self.drop()
        self._allocates.clear()
        self._failure = None
