import pytest
import torch
from kernel_cases import DEVICE, noise, poisoned, run_native

from qwen_fast.kernels import compiling
from qwen_fast.kernels.flat_swiglu import flat_swiglu

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_is_launched_inside_and_all_is_as_usual_afterwards(monkeypatch, fails):
    if fails:
        monkeypatch.setattr(compiling, "_launcher", lambda *_: 1 / 0)
    gate, out = noise(1, 3, 256, dtype=torch.float16), poisoned(1, 3, 256, dtype=torch.float16)
    with compiling.compile_only(DEVICE):
        run_native(flat_swiglu, gate, gate, out)
    assert out.isnan().all()
    run_native(flat_swiglu, gate, gate, out)
    assert out.isfinite().all()
