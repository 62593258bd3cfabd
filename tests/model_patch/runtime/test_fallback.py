"""Where kernels cannot run, the result is eager's, and the status gives the reason and the fix."""

import subprocess
import sys

import comfy.model_management
import pytest
import torch
from kernel_cases import DEVICE, GATE_LAYOUTS, ON_GPU, gate_case
from sampling import KERNELS, assert_fast_path, moded, model, sample, states

from qwen_fast.kernels import backend, probes, qk_norm_rope, residual_gate
from qwen_fast.kernels.backend import device_refusal
from qwen_fast.kernels.cards import Card
from qwen_fast.kernels.dispatch import Dispatcher
from qwen_fast.kernels.residual_gate import Gated
from qwen_fast.model_patch.qwen_image import runner
from qwen_fast.model_patch.report.counters import Report
from qwen_fast.model_patch.status import last_status
from qwen_fast.tools.checkout import ROOT

CUDA = torch.device("cuda", 0)


@pytest.fixture
def no_launch(monkeypatch):
    """Fails the test at any attempt to start a native kernel."""
    for name, module in sys.modules.items():
        if name.startswith("qwen_fast.kernels.") and hasattr(module, "launch"):
            monkeypatch.setattr(module, "launch", lambda *args, **kwargs: pytest.fail("a native kernel was attempted"))


@pytest.fixture
def hip(monkeypatch, no_launch):
    """Simulated ROCm, which says nothing about AMD hardware. On a CPU, only this flag keeps the kernels away."""
    monkeypatch.setattr(torch.version, "hip", "6.4.0")
    monkeypatch.setattr(backend, "INTERPRETED", True)


@pytest.fixture
def fresh_probes():
    probes._launch.cache_clear()
    yield
    probes._launch.cache_clear()


class Unbuildable:
    def __getitem__(self, grid):
        raise subprocess.CalledProcessError(1, "cc")


def assert_eager(stock, mode, reason):
    ours = moded(stock, mode)
    assert torch.equal(sample(ours), sample(stock))
    status = last_status(ours)
    assert status["blocks"] == {"pack": 12, "stock": 0}
    for name in (*KERNELS, "text_qkv", *["gemm_8bit"] * (mode == "8bit")):
        assert status["features"][name]["state"] == "fallback"
        assert status["features"][name]["calls"] == 0
        assert reason in status["features"][name]["reason"]
    return status


@pytest.mark.parametrize("layout", GATE_LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_hip_takes_the_eager_gate(hip, dtype, layout):
    residual, update, gate = gate_case(layout, dtype)
    out, report = torch.empty_like(residual), Report()
    Dispatcher(report, {}).run(residual_gate.residual_gate, residual, Gated(update, gate, True), out)
    assert torch.equal(out, residual + gate * update)
    assert ["ROCm" in refusal.reason for _, refusal in report.tally] == [True]


@pytest.mark.skipif(ON_GPU, reason="PyTorch's own CUDA code reads the same flag")
@pytest.mark.parametrize("mode", ["fast", "8bit"])
def test_hip_samples_without_a_single_launch(hip, mode):
    assert "ROCm" in assert_eager(model(), mode, "ROCm")["features"]["cuda_graph"]["reason"]


@pytest.mark.skipif(ON_GPU, reason="needs a machine without a GPU")
def test_on_a_cpu_all_five_features_fall_back(no_launch):
    assert assert_eager(model(), "fast", "CPU")["features"]["cuda_graph"]["state"] == "fallback"


def test_mps_and_old_cards_are_refused_before_any_launch(monkeypatch, no_launch):
    assert "MPS" in device_refusal(torch.device("mps")).reason
    monkeypatch.setattr(backend, "card", lambda device: Card((7, 5), 40))
    assert "sm_75" in probes.native_refusal(CUDA, torch.float16).reason


@pytest.mark.parametrize("mode", ["fast", "8bit"])
def test_triton_missing(monkeypatch, no_launch, mode):
    monkeypatch.setattr(backend, "INTERPRETED", True)  # so that a CPU is no reason of its own
    monkeypatch.setattr(backend, "triton", None)
    status = assert_eager(model(), mode, "Triton is not installed")
    assert "install the triton" in status["features"]["norm_modulate"]["fix"]
    assert not ON_GPU or status["graphs"]["replays"] > 0


def test_the_kernels_import_without_triton():
    script = (
        "import sys; sys.modules['triton'] = None; import kernels.gemm_8bit, kernels.attention, kernels.text_linear"
    )
    script += ", kernels.swiglu, kernels.upcast; print(kernels.backend.triton)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).strip() == "None"


def test_triton_that_cannot_compile(monkeypatch, fresh_probes):
    monkeypatch.setattr(backend, "INTERPRETED", True)
    monkeypatch.setattr(residual_gate, "_residual_gate", Unbuildable())
    status = assert_eager(model(), "fast", "could not compile")
    assert "headers" in status["features"]["norm_modulate"]["fix"]


@pytest.mark.gpu
def test_one_kernel_that_cannot_compile_leaves_the_others_native(monkeypatch):
    monkeypatch.setattr(qk_norm_rope, "_qk_norm_rope", Unbuildable())
    stock = model()
    ours = moded(stock, "exact")
    assert torch.equal(sample(ours), sample(stock))
    assert [states(ours)[name] for name in (*KERNELS, "cuda_graph")] == ["active", "fallback", "active", "active"]


def test_fp32_takes_the_eager_path(monkeypatch, no_launch):
    monkeypatch.setattr(backend, "INTERPRETED", True)
    assert probes.native_refusal(DEVICE, torch.float32)
    assert_eager(model(dtype=torch.float32), "fast", "float32")


def failing_once(monkeypatch, error):
    forward = runner.forward

    def fail(*args):
        monkeypatch.setattr(runner, "forward", forward)
        raise error

    monkeypatch.setattr(runner, "forward", fail)


def test_the_driver_s_out_of_memory_is_not_held_against_the_fast_block(monkeypatch):
    ours = moded(model())
    failing_once(monkeypatch, RuntimeError("CUDA error: out of memory"))
    with pytest.raises(RuntimeError, match="out of memory"):
        sample(ours)
    sample(ours)
    assert_fast_path(ours)


def test_a_failed_block_gets_another_chance_after_an_unload(monkeypatch):
    ours = moded(model())
    failing_once(monkeypatch, RuntimeError("a passing fault"))
    sample(ours)
    assert last_status(ours)["blocks"] == {"pack": 0, "stock": 12}
    assert "modulation" not in states(ours)
    comfy.model_management.unload_all_models()
    sample(ours)
    assert_fast_path(ours)
