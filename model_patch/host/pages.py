"""Card memory that dynamic VRAM can take back between runs, while its addresses stay ours."""

import sys
from typing import Any

import comfy.memory_management
import torch
from torch import Tensor

from ...kernels.operation import ceil_div

PAGE = 32 * 2**20
ADDRESSES = 4 * 2**30  # for each buffer, at the least; they cost nothing
CALLED = ("fault", "unpin", "prioritize", "deprioritize", "loaded_size", "set_watermark_limit")


def _range_class() -> Any:
    found = getattr(sys.modules.get("comfy_aimdo.model_vbar"), "ModelVBAR", None)
    known = all(hasattr(found, name) for name in CALLED)
    return found if known and getattr(comfy.memory_management, "aimdo_enabled", False) else None


def available(device: torch.device) -> bool:
    return device.type == "cuda" and _range_class() is not None


class _Span:
    """What PyTorch makes a tensor of. The tensor keeps this, and so the addresses."""

    def __init__(self, addresses: Any, size: int) -> None:
        self._addresses = addresses
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (addresses.base_addr, False),
            "version": 3,
        }


class Pages:
    """The start of an address range of its own. Its bytes may be touched only between `hold` and `release`.

    A pin that outlasts a forward makes comfy-aimdo print a warning for each page. So pages are held by the range's
    limit instead, below which nothing is evicted. ComfyUI also lifts that limit after every node.
    """

    def __init__(self, device: torch.device, size: int) -> None:
        self._device, self.capacity = device, max(2 * size, ADDRESSES)
        self._range = _range_class()(self.capacity, device.index)
        self._held = 0  # pages
        self._signature: list[int] = []
        self.intact_bytes = 0  # how many bytes, from the start, still hold what they did before the last `hold`

    @property
    def resident(self) -> int:
        return int(self._range.loaded_size())

    def hold(self, size: int) -> Tensor | None:
        """At least `size` bytes, or None if the card has no room for them."""
        count = max(ceil_div(size, PAGE), self._held)
        self._range.prioritize()  # which also lifts the ceiling that an eviction has set
        signature = self._range.fault(self._range.base_addr, count * PAGE)
        if signature is None:
            return None
        self._held = count
        self._range.set_watermark_limit(count * PAGE)
        self._range.unpin(self._range.base_addr, count * PAGE)
        now = list(signature)[:count]
        same = [old == new for old, new in zip(self._signature, now, strict=False)]
        self.intact_bytes = PAGE * [*same, False].index(False)
        self._signature[:count] = now
        with torch.inference_mode(False):
            return torch.as_tensor(_Span(self._range, count * PAGE), device=self._device)

    def release(self, worth_keeping: bool) -> None:
        """Scratch goes before any weight does, since nothing has to be copied to get it back."""
        self._held = 0
        self._range.set_watermark_limit(0)
        if not worth_keeping:
            self._range.deprioritize()

    def evict_last(self) -> None:
        self._range.prioritize()
