"""`qwen-fast doctor`, and the diagnosis that it shares with the status route."""

import json

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from qwen_fast.model_patch import diagnosis
from qwen_fast.model_patch.report import features
from qwen_fast.tools import cli


def test_the_doctor_reports_versions_and_each_kernel(capsys, on_gpu):
    assert cli.main(["doctor", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["probed"] == on_gpu
    assert found["features"].keys() >= set(features.CORE)
    assert {feature["state"] for feature in found["features"].values()} == {"active" if on_gpu else "fallback"}
    assert cli.main(["doctor"]) == 0
    text = capsys.readouterr().out
    assert all(word in text for word in (found["versions"]["comfyui"], torch.__version__, *found["features"]))
    assert on_gpu or "NVIDIA" in text


def test_without_the_probe_no_tensor_is_touched():
    class Forbidding(TorchDispatchMode):
        def __torch_dispatch__(self, operation, *_, **__):
            pytest.fail(f"{operation} ran")

    with Forbidding():
        assert not diagnosis.diagnose(probe=False)["probed"]
