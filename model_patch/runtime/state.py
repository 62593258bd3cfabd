"""What outlives a sampling run, for each network. A network lives on one device; multi-GPU clones have their own."""

import gc
import threading
from collections.abc import Hashable
from typing import Protocol
from weakref import WeakKeyDictionary, finalize

import torch
from torch import nn

from ...kernels.backend import Refusal
from ..graphs.arena import Arena
from ..graphs.capture import free_workspaces
from ..graphs.store import GraphStore
from ..host.memory import free_memory
from ..host.options import OptionKinds
from ..host.pages import Pages
from ..host.patchers import network as network_of
from ..host.types import Patcher
from ..linear.lora_factors import LoraFactors
from ..linear.slots import Slots
from .timestep_cache import TimestepCache

# Without dynamic VRAM, ComfyUI cannot evict the arena. Unless it is small, it is freed if no graph needs its addresses.
# A large one is also freed if the VAE would miss the room.
SMALL_ARENA = 2**27
LARGE_ARENA = 2**30
ROOM_FOR_VAE = 8  # times the arena, as both grow with the picture


class PrefixCache(Protocol):
    """What a network has computed for the start of its sequence, and keeps for the next run."""

    def clear(self) -> None: ...


class ModelState:
    """Holds no reference to the network, so that both can be freed."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.graphs = GraphStore(device)
        self.arena = Arena(device, self.graphs.drop)
        self.modulation = TimestepCache(device)
        self.loras = LoraFactors(device)
        self.slots = Slots(device)
        self.prefix_cache: PrefixCache | None = None  # each network has its own kind
        self.verdicts: dict[Hashable, Refusal | None] = {}  # of first-use checks, by what each covered
        self.option_kinds = OptionKinds()
        self.speedups: dict[Hashable, float | None] = {}  # of a block over stock's; None where timing it failed
        self.broken: dict[str, Refusal] = {}  # features whose kernel did not build
        self.last_patcher_id: int | None = None  # id of the patcher that ran last
        self.weights_key: Hashable = None  # equal for two runs only if they sample the same MODEL, patches and all
        self.running = False
        self._layouts: dict[Hashable, int] = {}

    @property
    def pages_worth_keeping(self) -> list[Pages]:
        return [buffer.pages for buffer in (self.loras.buffer, self.modulation.buffer) if buffer.pages]

    def layout_id(self, layout: Hashable) -> int:
        """A small number for a large description, since it is hashed at every block."""
        return self._layouts.setdefault(layout, len(self._layouts))

    def finish(self) -> None:
        """Ends a run, and bounds what it leaves behind."""
        self.running = False
        self.slots.finish()
        self.arena.release()
        for buffer in (self.loras.buffer, self.modulation.buffer):
            buffer.release(worth_keeping=True)
        self.graphs.finish()
        held = self.arena.unevictable
        crowds_vae = held > LARGE_ARENA and free_memory(self.device) < ROOM_FOR_VAE * held
        if crowds_vae or (held > SMALL_ARENA and self.graphs.is_idle):
            self.graphs.clear()
            self.arena.clear()

    def free_vram(self) -> None:
        """Gives back all VRAM, and gives what failed another chance."""
        self.graphs.clear()
        _free_shared_vram()
        self.arena.clear()
        self.slots.clear()
        self.modulation.clear()
        self.loras.clear()
        if self.prefix_cache is not None:
            self.prefix_cache.clear()
        self.broken.clear()
        self.speedups = {key: ratio for key, ratio in self.speedups.items() if ratio is not None}
        self.verdicts = {key: None for key, refusal in self.verdicts.items() if refusal is None}


_states: WeakKeyDictionary[nn.Module, ModelState] = WeakKeyDictionary()
_threads_of_dropped_models: set[int] = set()  # which had run them


def find_state(network: nn.Module) -> ModelState | None:
    return _states.get(network)


def state_for(network: nn.Module, device: torch.device) -> ModelState:
    state = _states.get(network)
    if state is None or state.device != device:
        state = _states[network] = ModelState(device)
        finalize(state.graphs, _threads_of_dropped_models.add, threading.get_ident()).atexit = False
        if _free_after_collection not in gc.callbacks:
            gc.callbacks.append(_free_after_collection)
    return state


def release_on_detach(patcher: Patcher, unloaded: bool) -> None:
    """ComfyUI also detaches a patcher to reload it, to load a sibling, and when any clone is deleted.

    A sibling without this callback would not tell us of the unload, so making way for one counts as an unload.
    """
    state = find_state(network_of(patcher))
    if state is not None and not state.running and (unloaded or state.last_patcher_id == id(patcher)):
        state.free_vram()


def _free_shared_vram() -> None:
    """A stage that is warmed up counts on it too, since its capture must not allocate."""
    if all(state.graphs.is_idle and not state.running for state in _states.values()):
        free_workspaces()


def _free_after_collection(phase: str, details: dict[str, int]) -> None:
    """ComfyUI may drop a model from its cache without unloading it, and then collects garbage.

    The graphs are gone only when that ends. Another thread could take a workspace from under a product.
    """
    if phase == "stop" and details["generation"] == 2 and threading.get_ident() in _threads_of_dropped_models:
        _threads_of_dropped_models.remove(threading.get_ident())
        _free_shared_vram()
