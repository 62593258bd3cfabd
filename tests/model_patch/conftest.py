import comfy.model_management
import pytest
import stand_ins
import torch
from kernel_cases import INTERPRETED

from qwen_fast.model_patch.graphs import store
from qwen_fast.model_patch.qwen_image import buffers
from qwen_fast.model_patch.runtime import context


@pytest.fixture(autouse=True)
def _as_the_server_runs_nodes():
    with torch.inference_mode():
        yield
    comfy.model_management.interrupt_current_processing(False)


@pytest.fixture(autouse=True)
def _in_the_interpreter(monkeypatch):
    if INTERPRETED:
        monkeypatch.setattr(buffers, "TEXT_STEP", 16)  # each row is a program, and takes milliseconds
        monkeypatch.setattr(store, "Recorder", stand_ins.Recorder)
        monkeypatch.setattr(context, "vendor_refusal", lambda device: None)
        monkeypatch.setattr(context.RunContext, "has_room_to_allocate", lambda self: True)
