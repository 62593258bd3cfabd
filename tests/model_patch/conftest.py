import comfy.model_management
import pytest
import torch


@pytest.fixture(autouse=True)
def _as_the_server_runs_nodes():
    with torch.inference_mode():
        yield
    comfy.model_management.interrupt_current_processing(False)
