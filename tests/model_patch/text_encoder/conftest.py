from dataclasses import replace

import comfy.model_management
import encoders
import pytest
import stand_ins
from kernel_cases import INTERPRETED, ON_GPU

from qwen_fast.kernels import probes, upcast
from qwen_fast.model_patch.graphs import store
from qwen_fast.model_patch.linear import matmul
from qwen_fast.model_patch.runtime import context
from qwen_fast.model_patch.text_encoder import block, encoding


@pytest.fixture(autouse=True)
def _small_and_unloaded_afterwards(monkeypatch, _in_the_interpreter):
    monkeypatch.setattr(encoding, "DTYPE", encoders.HALF)
    if INTERPRETED:
        monkeypatch.setattr(upcast, "PLAIN_TILE", (32, 1024))
        monkeypatch.setattr(block, "ROW_STEP", 16)  # each row is a program, and takes milliseconds
    yield
    comfy.model_management.unload_all_models()


@pytest.fixture
def fast_path(monkeypatch):
    """Lets it run on a CPU too: references stand in for the kernels, and a recorder for the graphs."""
    if ON_GPU or INTERPRETED:
        return
    monkeypatch.setattr(probes, "native_refusal", lambda device, dtype: None)
    monkeypatch.setattr(store, "Recorder", stand_ins.Recorder)
    monkeypatch.setattr(context, "vendor_refusal", lambda device: None)
    for module, names in ((block, ("residual_norm", "bias_rope", "flat_swiglu")), (matmul, ("text_linear", "upcast"))):
        for name in names:
            operation = getattr(module, name)
            monkeypatch.setattr(module, name, replace(operation, refusal=lambda *_: None, native=operation.reference))
