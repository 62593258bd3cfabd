"""What outlives a sampling run, for each network. A network lives on one device; multi-GPU clones have their own."""

from collections.abc import Hashable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ...kernels.backend import Refusal
from ..graphs.arena import Arena
from ..graphs.store import GraphStore

LARGEST_IDLE_ARENA = 2**30  # a larger one is given back after each run, since the VAE comes next


class ModelState:
    """Holds no reference to the network, so that both can be freed."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.graphs = GraphStore(device)
        self.arena = Arena(device, self.graphs.drop)
        self.modulation: dict[bytes, Tensor] = {}  # by timestep embedding
        self.modulation_key: Hashable = None  # the weights and arithmetic that made it
        self.verdicts: dict[Hashable, Refusal | None] = {}  # of first-use checks, by what each covered
        self.broken: dict[str, Refusal] = {}  # features whose kernel did not build
        self.user: int | None = None  # id of the patcher that ran last
        self.running = False
        self._layouts: dict[Hashable, int] = {}

    def number_layout(self, layout: Hashable) -> int:
        """A small number for a large description, since it is hashed at every block."""
        return self._layouts.setdefault(layout, len(self._layouts))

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
        self.verdicts = {key: None for key, refusal in self.verdicts.items() if refusal is None}


_states: WeakKeyDictionary[nn.Module, ModelState] = WeakKeyDictionary()


def find_state(network: nn.Module) -> ModelState | None:
    return _states.get(network)


def state_for(network: nn.Module, device: torch.device) -> ModelState:
    state = _states.get(network)
    if state is None or state.device != device:
        state = _states[network] = ModelState(device)
    return state
