"""Makes ComfyUI offload a model that would fit."""

import importlib
from contextlib import contextmanager
from unittest.mock import patch

import comfy.memory_management
import comfy.model_management

DYNAMIC = comfy.memory_management.aimdo_enabled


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
