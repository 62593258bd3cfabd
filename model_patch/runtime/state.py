"""What outlives a sampling run, for each module tree. A tree lives on one device; multi-GPU clones have their own."""

from collections.abc import Hashable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ...kernels.backend import Refusal
from ..graphs.arena import Arena
from ..graphs.store import Graphs

LARGEST_IDLE_ARENA = 2**30  # a larger one is given back after each run, since the VAE comes next


class Engine:
    """Holds no reference to the model, so that both can be freed."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.graphs = Graphs(device)
        self.arena = Arena(device, self.graphs.drop)
        self.modulation: dict[bytes, Tensor] = {}  # by timestep embedding
        self.modulation_key: Hashable = None  # the weights and arithmetic that made it
        self.verdicts: dict[Hashable, Refusal | None] = {}  # of first-use checks, by kind of input
        self.broken: dict[str, Refusal] = {}
        self.user: int | None = None  # id of the patcher that ran last
        self.running = False
        self._kinds: dict[Hashable, int] = {}

    def name_kind(self, kind: Hashable) -> int:
        """A small number for a large description, since it is hashed at every block."""
        return self._kinds.setdefault(kind, len(self._kinds))

    def finish(self) -> None:
        """Ends a run, and bounds what it leaves behind."""
        self.running = False
        if self.arena.size > LARGEST_IDLE_ARENA:
            self.graphs.clear()
            self.arena.clear()
        elif self.graphs.overgrown:
            self.graphs.clear()
        self.arena.forget_shapes()

    def release(self) -> None:
        """Gives back all VRAM, and gives what failed another chance."""
        self.graphs.clear()
        self.arena.clear()
        self.modulation.clear()
        self.broken.clear()
        self.verdicts = {kind: None for kind, refusal in self.verdicts.items() if refusal is None}


_engines: WeakKeyDictionary[nn.Module, Engine] = WeakKeyDictionary()


def find_engine(model: nn.Module) -> Engine | None:
    return _engines.get(model)


def engine_for(model: nn.Module, device: torch.device) -> Engine:
    engine = _engines.get(model)
    if engine is None or engine.device != device:
        engine = _engines[model] = Engine(device)
    return engine
