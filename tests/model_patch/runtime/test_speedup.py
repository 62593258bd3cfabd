"""A block is timed both ways at first use. The status has the ratio, and nothing else depends on it."""

import time
from dataclasses import replace

import comfy.sd
import nodes
import pytest
import torch
from gguf_models import gguf_model, with_lora
from kernel_cases import INTERPRETED
from models21 import seeded_conditioning21, seeded_latent21, seeded_model21
from offloading import room_for
from sampling import BRIEF, HALF, HEADS, assert_fast_path, moded, model, sample

from qwen_fast.model_patch.qwen_image import block
from qwen_fast.model_patch.runtime import speedup
from qwen_fast.model_patch.status import last_status
from qwen_fast.tools.seeded import seeded_lora

JOB = BRIEF | {"steps": 1} if INTERPRETED else BRIEF


@pytest.fixture(autouse=True)
def timings(monkeypatch):
    """Of each side, in turn. The interpreter has no CUDA events, and takes seconds for each round."""
    taken, on_card = [], speedup.milliseconds

    def on_cpu(work, replays):
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    def timed(*arguments):
        taken.append((on_cpu if INTERPRETED else on_card)(*arguments))
        return taken[-1]

    monkeypatch.setattr(speedup, "milliseconds", timed)
    return taken


@pytest.mark.kernels
def test_a_slow_kernel_is_told_and_changes_neither_the_path_nor_strict(monkeypatch, timings):
    gate = block.residual_gate

    def slow(*arguments):
        time.sleep(0.2) if INTERPRETED else torch.cuda._sleep(10**9)
        gate.native(*arguments)

    monkeypatch.setattr(block, "residual_gate", replace(gate, native=slow))
    ours = moded(model(1), strict=True)
    first, status = sample(ours, **JOB), last_status(ours)
    assert status["block_speedup"] == round(timings[1] / timings[0], 2) < 1
    assert (status["verdict"], status["advice"]) == ("slower", "Try a Qwen Speed Mode node with native_kernels off.")
    assert_fast_path(ours, graphs=False)
    assert torch.equal(sample(ours, **JOB), first)
    assert (len(timings), last_status(ours)["block_speedup"]) == (2, status["block_speedup"])


def lora_on(patcher):
    return comfy.sd.load_lora_for_models(patcher, None, seeded_lora(2, HEADS, size=0.5), 1.0, 0)[0]


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["exact", "fast", "8bit"])
@pytest.mark.parametrize("file", ["bf16", "fp8", "fp8_scaled", "int8_convrot", "gguf"])
def test_each_file_is_timed_and_keeps_its_weights_and_lora(monkeypatch, file, mode):
    def ours():
        patcher = gguf_model() if file == "gguf" else model(format=file)
        return moded(patcher if mode == "exact" else with_lora(patcher) if file == "gguf" else lora_on(patcher), mode)

    timed = ours()
    result = sample(timed)
    assert "block_speedup" in last_status(timed)
    monkeypatch.setattr(speedup.BlockTimer, "is_due", lambda *_: False)
    assert torch.equal(sample(ours()), result)


@pytest.mark.gpu
def test_a_much_larger_job_is_timed_again_up_to_the_limit(timings):
    ours, counts = moded(model(1)), []
    for side in (64, 72, 1024, 1536):
        sample(ours, size=(side, side), steps=1, cfg=1.0)
        counts.append(len(timings) // 2)
    assert counts == [1, 1, 2, 2]


@pytest.mark.gpu
def test_streamed_weights_are_not_timed(timings):
    ours = moded(model())
    with room_for(0.0):
        sample(ours)
    assert not timings
    assert "block_speedup" not in last_status(ours)


@pytest.mark.gpu
def test_a_failure_to_time_costs_only_the_ratio(monkeypatch):
    def no_room(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(speedup, "milliseconds", no_room)
    ours = moded(model(), strict=True)
    sample(ours)
    assert "block_speedup" not in last_status(ours)
    assert_fast_path(ours)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["fast", "8bit"])
def test_qwen_image_21_is_timed(mode):
    ours, prompt = moded(seeded_model21(3, dtype=HALF), mode), seeded_conditioning21(5, 0, references=[(32, 32)])
    nodes.common_ksampler(ours, 1, 3, 1.0, "euler", "simple", prompt, prompt, seeded_latent21(256, 128))
    assert "block_speedup" in last_status(ours)
    assert_fast_path(ours)


@pytest.mark.kernels
def test_both_sides_of_21_do_the_same_work(monkeypatch):
    results = []

    def run_once(work, replays):
        results.append(work().float().clone())
        return 1.0

    monkeypatch.setattr(speedup, "milliseconds", run_once)
    ours, prompt = moded(seeded_model21(2, dtype=HALF)), seeded_conditioning21(5, 0, references=[(32, 32)])
    nodes.common_ksampler(ours, 1, 1, 1.0, "euler", "simple", prompt, prompt, seeded_latent21(64, 32))
    assert_fast_path(ours, graphs=False)
    assert last_status(ours)["block_speedup"] == 1
    fast, stock = results
    assert fast.shape == stock.shape == (1, 8, 256)
    assert (fast - stock).norm() < 0.02 * stock.norm()


@pytest.mark.gpu
def test_slow_launches_count_only_where_no_graph_spares_them():
    x, pause = torch.zeros(1, device="cuda"), 3 * speedup.HEAD_START / 2e9  # seconds, at 2 GHz

    def slowly_launched():
        x.add_(1)
        time.sleep(pause)
        x.add_(1)

    assert speedup.milliseconds(slowly_launched, True) < speedup.milliseconds(slowly_launched, False) / 10


@pytest.mark.gpu
def test_no_round_starts_behind_earlier_work():
    ends, were_done = [], []

    def work():
        were_done.extend(end.query() for end in ends[-1:])
        torch.cuda._sleep(speedup.HEAD_START)
        ends.append(torch.cuda.current_stream().record_event())

    speedup.milliseconds(work, False)
    assert were_done == [True] * speedup.ROUNDS
