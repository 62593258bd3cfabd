"""ComfyUI's account of VRAM and RAM."""

import comfy.model_management
import torch
from torch import Tensor

from .types import Patcher


def main_device() -> torch.device:
    device: torch.device = comfy.model_management.get_torch_device()
    return device


def free_memory(device: torch.device) -> int:
    return int(comfy.model_management.get_free_memory(device))


def loaded_patchers(device: torch.device) -> list[Patcher]:
    known: list[Patcher | None] = comfy.model_management.loaded_models()  # None is one that another pack has leaked
    return [patcher for patcher in known if patcher is not None and patcher.load_device == device]


def room(device: torch.device) -> int:
    """The VRAM that one model could have if ComfyUI evicted all others."""
    free = free_memory(device) - int(comfy.model_management.extra_reserved_memory())
    return free + sum(patcher.loaded_size() for patcher in loaded_patchers(device))


def page_lock(tensor: Tensor) -> bool:
    """Makes copies to the card asynchronous, if ComfyUI's allowance of locked RAM has room."""
    return bool(comfy.model_management.pin_memory(tensor))


def page_unlock(tensor: Tensor) -> None:
    comfy.model_management.unpin_memory(tensor)
