"""`qwen-fast doctor`, and the diagnosis that it shares with the status route."""

import json

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from qwen_fast.kernels import backend
from qwen_fast.model_patch import diagnosis
from qwen_fast.model_patch.report import features
from qwen_fast.tools import cli


def test_the_doctor_reports_versions_and_each_kernel(capsys, on_gpu, monkeypatch):
    if not on_gpu:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert cli.main(["doctor", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["probed"] == on_gpu
    assert found["features"].keys() >= set(features.CORE)
    assert {feature["state"] for feature in found["features"].values()} == {"active" if on_gpu else "fallback"}
    assert cli.main(["doctor"]) == 0
    text = capsys.readouterr().out
    assert all(word in text for word in (found["versions"]["comfyui"], torch.__version__, *found["features"]))
    assert on_gpu or "NVIDIA" in text


@pytest.mark.parametrize(("visible", "code"), [("0", 1), ("", 0)])
def test_the_doctor_fails_if_the_kernels_cannot_run_on_a_visible_card(visible, code, tmp_path, monkeypatch, capsys):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA GeForce RTX 4090'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(backend, "triton", None)
    assert cli.main(["doctor", "--json"]) == code
    printed = capsys.readouterr()
    assert json.loads(printed.out)["features"]["residual_gate"]["state"] == "fallback"
    assert ("has an NVIDIA card" in printed.err) == bool(code)


def test_without_the_probe_no_tensor_is_touched():
    class Forbidding(TorchDispatchMode):
        def __torch_dispatch__(self, operation, *_, **__):
            pytest.fail(f"{operation} ran")

    with Forbidding():
        assert not diagnosis.diagnose(probe=False)["probed"]
