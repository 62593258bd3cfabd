"""Makes ComfyUI offload a model that would fit."""

import importlib
from contextlib import contextmanager
from unittest.mock import patch

import comfy.memory_management
import comfy.model_management
from comfy.patcher_extension import WrappersMP

DYNAMIC = comfy.memory_management.aimdo_enabled


def watching(patcher, look):
    """The list gets what `look` returns at the end of each forward, while the layers have the run's addresses."""
    seen = []

    def watch(executor, *args, **kwargs):
        output = executor(*args, **kwargs)
        seen.append(look())
        return output

    patcher.remove_wrappers_with_key(WrappersMP.DIFFUSION_MODEL, "watch")
    patcher.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, "watch", watch)
    return seen


def was_loaded(layer):
    return vars(layer).get("_v_signature") is not None


@contextmanager
def room_for(share):
    """Each model that loads meanwhile finds room on the card for that share of its weights."""
    if DYNAMIC:  # its own limit counts in pages that are as large as a narrow model
        owner, name = importlib.import_module("comfy_aimdo.model_vbar").ModelVBAR, "fault"

        def limited(vbar, address, size):
            return original(vbar, address, size) if address + size - vbar.base_addr <= share * vbar.offset else None
    else:
        owner, name = comfy.model_management.LoadedModel, "model_load"

        def limited(loaded, memory=0, **options):
            return original(loaded, max(share * loaded.model_memory() - loaded.model_loaded_memory(), 0.1), **options)

    original = getattr(owner, name)
    with patch.object(owner, name, limited):
        yield
