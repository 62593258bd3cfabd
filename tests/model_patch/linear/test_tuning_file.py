"""When the int8 product is tuned, and the file that keeps the result. The timing itself is made up."""

import json
from contextlib import nullcontext
from pathlib import Path

import folder_paths
import pytest
import torch
from sampling import model

from qwen_fast.kernels import backend, gemm_8bit
from qwen_fast.kernels.cards import SMALL, Card
from qwen_fast.kernels.formats import Weight
from qwen_fast.model_patch.linear import tuning
from qwen_fast.model_patch.linear.plan import plan_for
from qwen_fast.model_patch.linear.policy import Policy
from qwen_fast.model_patch.qwen_image import QwenImage

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(backend.INTERPRETED, reason="the interpreter is never tuned")
ADA, FOUND = Card((8, 9), 128), (SMALL[1], SMALL[2])  # without a LoRA, and with one


@pytest.fixture(scope="module")
def plans():
    patcher = model(1, format="fp8")
    policies = (Policy(mode, True, patcher.model.get_dtype_inference(), ADA, None) for mode in ("fast", "8bit"))
    return {policy.mode: plan_for(patcher, patcher, policy, QwenImage.roles) for policy in policies}


@pytest.fixture
def file(monkeypatch, tmp_path):
    monkeypatch.setattr(folder_paths, "user_directory", str(tmp_path))
    return tmp_path / "qwen_fast" / tuning.FILE


@pytest.fixture
def start(monkeypatch, plans, file):
    """Runs two prompts as a new process would, and returns how often it tuned."""
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "RTX 4090")
    monkeypatch.setattr(torch.cuda, "device", nullcontext)

    def run(mode="8bit", error=None, loras=False):
        calls = []

        def tune(device, dtype, lora, progress):
            calls.append(1)
            if error:
                raise error
            return FOUND[lora]

        monkeypatch.setattr(tuning.tuning, "tune", tune)
        forget()
        for _ in range(2):
            tuning.tune_for(plans[mode], torch.device("cpu"), loras)
        return len(calls)

    yield run
    forget()


def forget():
    for lora in tuning.CASES:
        gemm_8bit.TUNED.pop((ADA, lora), None)


def tile(dtype=torch.int8, lora=None):
    return gemm_8bit.tile_for(ADA, Weight(torch.empty(0, dtype=dtype), lora=lora))


def test_it_is_done_once_for_a_card_and_a_triton_and_only_for_int8(monkeypatch, start, file):
    assert (start("fast"), file.exists()) == (0, False)
    assert [start(), start()] == [1, 0]
    assert [start(loras=True), start(loras=True)] == [1, 0]
    assert (tile(), tile(lora="some"), tile(torch.float8_e4m3fn)) == (*FOUND, SMALL[0])
    monkeypatch.setattr(backend.triton, "__version__", "9.0.0")
    assert [start(), start()] == [1, 0]
    assert len(json.loads(file.read_text())) == 2


def test_a_released_file_is_read(monkeypatch, start, file):
    monkeypatch.setattr(backend.triton, "__version__", "3.6.0")
    file.parent.mkdir()
    file.write_bytes(Path(__file__).with_name("released").joinpath(tuning.FILE).read_bytes())
    assert (start(loras=True), tile(), tile(lora="some")) == (0, SMALL[3], SMALL[0])


@pytest.mark.parametrize(
    "damage",
    [
        lambda good: b"",
        lambda good: good[:40],
        lambda good: b"\xff\x00" * 9,
        lambda good: b"[" * 100_000,
        lambda good: b"[1]",
        lambda good: good.replace(b"256x", b"512x"),
        lambda good: json.dumps(dict.fromkeys(json.loads(good), 7)).encode(),
        lambda good: json.dumps({key: {"plain": []} for key in json.loads(good)}).encode(),
    ],
)
def test_a_damaged_file_is_made_anew(start, file, damage):
    start()
    good = file.read_bytes()
    file.write_bytes(damage(good))
    assert (start(), tile(), file.read_bytes()) == (1, FOUND[0], good)


@pytest.mark.parametrize("obstacle", ["a file for the folder", "a folder for the file"])
def test_where_nothing_can_be_written_the_result_lasts_for_the_process(start, file, caplog, obstacle):
    """Permissions would not stop root."""
    file.parent.touch() if obstacle == "a file for the folder" else file.mkdir(parents=True)
    assert (start(), tile()) == (1, FOUND[0])
    assert "cannot be written" in caplog.text
    assert not list(file.parent.parent.rglob("*.part"))


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("full"), backend.KernelError("broken")], ids=str)
def test_a_failure_leaves_the_table_s_tile_and_no_file(start, file, error):
    assert (start(error=error), tile(), file.exists()) == (1, SMALL[0], False)
