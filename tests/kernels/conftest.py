import pytest
import torch
from kernel_cases import DEVICE

from qwen_fast.kernels.backend import card
from qwen_fast.kernels.formats import Format


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _fp8_needs_its_tensor_cores(request):
    parameters = getattr(request.node, "callspec", None)
    if parameters and parameters.params.get("format") is Format.FP8 and not card(DEVICE).fp8:
        pytest.skip("needs sm_89 or newer")
