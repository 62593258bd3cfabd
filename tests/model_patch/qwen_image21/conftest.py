import pytest
from kernel_cases import ON_GPU
from sampling import NATIVE, assert_fast_path, states

from qwen_fast.kernels import backend
from qwen_fast.model_patch.status import last_status


@pytest.fixture(params=["native", "unavailable"] if ON_GPU else ["unavailable"])
def ran(request, monkeypatch):
    """Takes Triton away or leaves it, and returns the matching assertion on a model's last run."""
    if request.param == "native":
        return assert_fast_path
    monkeypatch.setattr(backend, "triton", None)

    def on_references(patcher):
        assert last_status(patcher)["blocks"]["stock"] == 0, last_status(patcher)
        assert states(patcher)["qk_norm_rope"] == states(patcher)["swiglu"] == "fallback"
        assert states(patcher)["cuda_graph"] == ("active" if NATIVE else "fallback")

    return on_references
