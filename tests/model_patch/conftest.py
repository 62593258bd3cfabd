from dataclasses import replace

import comfy.model_management
import comfy.model_prefetch
import pytest
import stand_ins
import torch
from kernel_cases import INTERPRETED

from qwen_fast.kernels import upcast
from qwen_fast.model_patch.graphs import store
from qwen_fast.model_patch.graphs.capture import _no_collection
from qwen_fast.model_patch.linear.formats import fp8, gguf, kitchen
from qwen_fast.model_patch.qwen_image import buffers
from qwen_fast.model_patch.runtime import context, speedup


@pytest.fixture(autouse=True)
def _as_the_server_runs_nodes():
    with torch.inference_mode():
        yield
    comfy.model_management.interrupt_current_processing(False)
    comfy.model_prefetch.cleanup_prefetch_queues()


@pytest.fixture(autouse=True)
def _no_collection_while_comfyui_frees_memory(monkeypatch):
    """It goes through its list of models by index, and collecting an earlier test's model shortens that list."""
    monkeypatch.setattr(comfy.model_management, "free_memory", _no_collection()(comfy.model_management.free_memory))


@pytest.fixture(autouse=True)
def _in_the_interpreter(monkeypatch):
    if INTERPRETED:
        monkeypatch.setattr(buffers, "TEXT_STEP", 16)  # each row is a program, and takes milliseconds
        monkeypatch.setattr(upcast, "PLAIN_TILE", (128, 1024))
        monkeypatch.setattr(store, "Recorder", stand_ins.Recorder)
        monkeypatch.setattr(context, "vendor_refusal", lambda device: None)
        monkeypatch.setattr(context.RunContext, "has_room_to_allocate", lambda self: True)


@pytest.fixture(autouse=True)
def _unpacking_by_reference_in_the_interpreter(monkeypatch):
    """It would take minutes to unpack a block's weights. Those kernels have tests of their own."""
    unpacking = {gguf: "unpack unpack_rotated", fp8: "unpack_fp8", kitchen: "dequantize requantize unpack_fp8"}
    for module, names in unpacking.items() if INTERPRETED else ():
        for name in names.split():
            operation = getattr(module, name)
            monkeypatch.setattr(module, name, replace(operation, native=operation.reference))


@pytest.fixture(autouse=True)
def _untimed(request, monkeypatch):
    """Timing a block runs it several more times, which takes the interpreter long. On a card every test does it."""
    if INTERPRETED and request.path.name != "test_speedup.py":
        monkeypatch.setattr(speedup.BlockTimer, "is_due", lambda *_: False)
