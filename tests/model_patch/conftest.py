import pytest
import torch


@pytest.fixture(autouse=True)
def _as_the_server_runs_nodes():
    with torch.inference_mode():
        yield
