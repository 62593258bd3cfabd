"""All steering of ComfyUI's loader. Each part checks what it assumes, and otherwise leaves the loading to ComfyUI."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

from ....kernels.backend import Refusal
from .. import overrides, prefetch, sampling
from ..types import Guider, Layer, Patcher
from .addresses import Addresses
from .contract import Contract
from .load_order import is_loaded, loading_in_order
from .ranking import prioritize_over_encoders
from .reloading import loading_once

__all__ = ["Loader", "Placement", "loading_once", "prioritize_over_encoders"]


class Placement(NamedTuple):
    off_card: tuple[Layer, ...] = ()
    modulation_bytes: int = 0  # how much of that is modulation
    ordered: Mapping[Layer, int] | None = None  # if they may not all fit: the others and their sizes, block by block
    copies: Patcher | None = None  # a model of layers that stand in for some of those off the card
    reserved: int = 0  # bytes that we will put on the card later; without dynamic VRAM, no weight makes way then
    slots: int = 0  # likewise, but only if some of `ordered` stay off the card


class Loader:
    """Has one model placed for one run. All that it changes in ComfyUI's objects is undone when `run` closes."""

    def __init__(self, guider: Guider, patcher: Patcher, placement: Placement, run: ExitStack) -> None:
        self._patcher, self._placement, self._contract = patcher, placement, Contract()
        self._size = patcher.model_size()
        self._addresses = Addresses(patcher)
        self._copies_addresses = Addresses(placement.copies) if placement.copies else None
        self._placed, self._off_card = run.enter_context(ExitStack()), run.enter_context(ExitStack())
        self._allow_on_card: Callable[[Layer], None] = lambda layer: None
        self._unclaimed: list[Addresses] = []
        run.enter_context(self._loading(patcher))
        for one in filter(None, (patcher, placement.copies)):
            self._placed.enter_context(prefetch.fetches_undone_on_error(one.model))
        if placement.copies:
            run.enter_context(loading_once(placement.copies))
        if patcher is guider.model_patcher:  # ComfyUI loads the clones for other cards along with it
            run.enter_context(sampling.loading_wrapped(guider, self._load))

    @property
    def refusal(self) -> Refusal | None:
        """Why ComfyUI's ordinary loading ran instead."""
        return self._contract.refusal

    def after_load(self) -> int:
        """Comes before the first forward. Returns how many bytes of modulation really are off the card."""
        (off_card, modulation_bytes, ordered, *_), contract = self._placement, self._contract
        if not self._patcher.is_dynamic():
            return 0 if any(map(is_loaded, off_card)) else modulation_bytes
        if not (off_card or ordered):
            return 0
        with contract.checked():
            if ordered and self._copies_addresses:
                self._placed.enter_context(self._copies_addresses.rearranged(list(ordered)))
            self._placed.enter_context(self._addresses.rearranged([*(ordered or ()), *off_card]))
            self._unclaimed = list(filter(None, (self._copies_addresses, self._addresses)))
            self._allow_on_card = self._off_card.enter_context(overrides.off_card(off_card))
        saved = 0 if contract.refusal else modulation_bytes
        with contract.checked():
            self._off_card.enter_context(overrides.never_page_locked(off_card))
        return saved

    def claim_room(self) -> None:
        """Settles which blocks stay on the card, at the first call. It may evict whatever the run does not yet hold."""
        while self._unclaimed:
            with self._contract.checked():
                self._unclaimed.pop(0).claim(self._placement.ordered or ())

    def allow_on_card(self, layer: Layer) -> None:
        """Lets a layer onto the card after all."""
        self._allow_on_card(layer)

    def allow_all_on_card(self) -> None:
        self._off_card.close()

    def _load(self, load: Callable[..., object], patcher: Patcher, *args: Any, **kwargs: Any) -> object:
        """Another pack's wrapper may have ComfyUI load a clone, which has none of our overrides."""
        if patcher.model is not self._patcher.model:
            return load(patcher, *args, **kwargs)
        saved = 0 if patcher.is_dynamic() else self._placement.modulation_bytes
        with (
            nullcontext() if patcher is self._patcher else self._loading(patcher),
            overrides.size_replaced(patcher, self._size - saved),
        ):
            return load(patcher, *args, **kwargs)

    @contextmanager
    def _loading(self, patcher: Patcher) -> Iterator[None]:
        off_card, _, ordered, copies, reserved, slots = self._placement
        with ExitStack() as stack:
            if ordered and not patcher.is_dynamic():
                in_order = loading_in_order(patcher, self._size, ordered, off_card, reserved, slots, self._contract)
                stack.enter_context(in_order)
            stack.enter_context(loading_once(patcher))
            if copies:
                stack.enter_context(overrides.loaded_with(patcher, [copies]))
            yield
