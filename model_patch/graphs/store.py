"""Replays stages of a block as CUDA graphs. A stage runs eagerly once, is captured on its second call, and replays."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch

from ...kernels.backend import Refusal
from ...kernels.dispatch import Dispatcher, Tally
from ..host.layers import Layer
from ..host.residency import Pinned
from .capture import CaptureError, Recorder

KEPT = 720  # graphs carried into a new run: six shapes of the 20B model
MOST = 1440
STREAMED = Refusal(
    "some weights do not fit on the card, and stream in at every step",
    "Use an 8-bit file or mode 8bit, or free some VRAM.",
)
CROWDED = Refusal("too little VRAM is free to capture PyTorch's own operations safely", "Turn native_kernels on.")
FULL = Refusal(f"this run has more shapes than {MOST} graphs can cover")


class Outcome(NamedTuple):
    replayed: bool = False
    captured: bool = False
    refusal: Refusal | None = None


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    tally: Tally  # the calls that one replay stands for


class Graphs:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._recorder: Recorder | None = None
        self._graphs: dict[Hashable, _Graph] = {}
        self._allocates: dict[Hashable, bool] = {}  # for each stage that has run: whether it allocated memory
        self._failure: Refusal | None = None
        self._may_branch = False

    def __len__(self) -> int:
        return len(self._graphs)

    @property
    def overgrown(self) -> bool:
        return max(len(self._graphs), len(self._allocates)) > KEPT

    def run(
        self,
        key: Hashable,
        layers: Sequence[Layer],
        work: Callable[[], None],
        ops: Dispatcher,
        room: Callable[[], bool],
    ) -> Outcome:
        """`work` may touch only the arena and the weights of `layers`, and `key` must settle all that it launches."""
        with Pinned(layers, self._device) as pinned:
            refusal = STREAMED if pinned.streamed else self._failure
            if pinned.addresses is not None and key in self._allocates and refusal is None:
                captured = (key, pinned.addresses) not in self._graphs
                if captured:
                    refusal = self._capture(key, pinned.addresses, work, ops, room)
                if refusal is None:
                    graph, tally = self._graphs[key, pinned.addresses]
                    graph.replay()
                    ops.add(tally)
                    return Outcome(True, captured)
        references = ops.references
        work()
        if not pinned.streamed:  # streamed weights may take another path, and so be no rehearsal for a capture
            self._allocates[key] = ops.references > references
        return Outcome(refusal=refusal)

    def _capture(
        self, key: Hashable, addresses: Hashable, work: Callable[[], None], ops: Dispatcher, room: Callable[[], bool]
    ) -> Refusal | None:
        if len(self._graphs) >= MOST:
            return FULL
        if self._allocates[key] and not room():  # dynamic VRAM would evict weights, and so break the capture
            return CROWDED
        self._recorder = self._recorder or Recorder(self._device)
        tally: Tally = Counter()
        self._may_branch = not self._allocates[key]
        try:
            with ops.counting_into(tally):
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
        """For when a buffer moves."""
        self._graphs.clear()
        if self._recorder is not None:
            self._recorder.close()
            self._recorder = None

    def clear(self) -> None:
        self.drop()
        self._allocates.clear()
        self._failure = None
