"""ComfyUI's account of VRAM and RAM."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import comfy.model_management
import psutil
import torch
from torch import Tensor

from .types import Patcher

CONTROL_GROUPS = (  # version 2, and version 1
    (Path("/sys/fs/cgroup"), "memory.max", "memory.current", "inactive_file"),
    (Path("/sys/fs/cgroup/memory"), "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def main_device() -> torch.device:
    device: torch.device = comfy.model_management.get_torch_device()
    return device


def free_memory(device: torch.device) -> int:
    return int(comfy.model_management.get_free_memory(device))


def loaded_patchers(device: torch.device) -> list[Patcher]:
    known: list[Patcher | None] = comfy.model_management.loaded_models()  # None is one that another pack has leaked
    return [patcher for patcher in known if patcher is not None and patcher.load_device == device]


def vram_budget(device: torch.device) -> int:
    """The VRAM that one model could have if ComfyUI evicted all others."""
    free = free_memory(device) - int(comfy.model_management.extra_reserved_memory())
    return free + sum(patcher.loaded_size() for patcher in loaded_patchers(device))


def reclaimable_vram(patcher: Patcher) -> int:
    """The VRAM that is free, or that dynamic VRAM could free by evicting anything, the model's own weights included."""
    return int(patcher.get_free_memory(patcher.load_device) - comfy.model_management.extra_reserved_memory())


def others_in_workflow(patcher: Patcher) -> int:
    """The bytes of the other models that ComfyUI has lately used on this card: encoders, VAE and ControlNets."""
    others = [other for other in loaded_patchers(patcher.load_device) if not _samples_or_is_ours(other)]
    return sum(other.model_size() for other in others)


def _samples_or_is_ours(patcher: Patcher) -> bool:
    return hasattr(patcher.model, "diffusion_model") or type(patcher.model).__name__.startswith("QwenFast")


def free_ram() -> int:
    """psutil reports the whole machine, but a container is stopped at its own limit."""
    return min([int(psutil.virtual_memory().available), *_room_in_control_groups()])


def _room_in_control_groups() -> Iterator[int]:
    """File cache that is not in use counts as used there, but the kernel gives it up."""
    for folder, limit, used, cache in CONTROL_GROUPS:
        with suppress(OSError, ValueError):  # there is no such group, or its limit is "max"
            counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            yield int((folder / limit).read_text()) - int((folder / used).read_text()) + int(counts.get(cache, 0))


def may_copy_ahead() -> bool:
    """False under `--disable-async-offload`."""
    return getattr(comfy.model_management, "NUM_STREAMS", 0) > 0


def may_lock_pages() -> bool:
    """False under `--disable-pinned-memory`."""
    return getattr(comfy.model_management, "MAX_PINNED_MEMORY", 0) > 0


def page_lock(tensor: Tensor) -> bool:
    """Makes copies to the card asynchronous, if ComfyUI's allowance of locked RAM has room."""
    return bool(comfy.model_management.pin_memory(tensor))


def page_unlock(tensor: Tensor) -> None:
    if may_lock_pages() and tensor.is_pinned():
        comfy.model_management.unpin_memory(tensor)
