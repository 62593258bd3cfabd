import pytest
import torch
from kernel_cases import ON_GPU, error
from sampling import NATIVE, assert_fast_path, moded, model, sample, states, text

from qwen_fast.model_patch.status import last_status

JOBS = {
    "text to image": {},
    "cfg 1": {"cfg": 1.0},
    "batch": {"batch": 3},
    "both conditions in one batch": {"negative": text(9, seed=1)},
    "odd size": {"size": (72, 40)},
    "mask": {"positive": text(masked=3)},
    "layers": {"frames": 3},
    "references at zero": {"positive": text(references=[(48, 32), (32, 56)], method="index_timestep_zero"), "batch": 2},
}


@pytest.fixture(scope="module")
def stock():
    return model()


@pytest.mark.parametrize("job", JOBS)
def test_exact_is_bit_identical(stock, job):
    ours = moded(stock, "exact")
    assert torch.equal(sample(ours, **JOBS[job]), sample(stock, **JOBS[job]))
    assert_fast_path(ours)
    assert states(ours)["text_qkv"] == "off"


@pytest.mark.parametrize("job", JOBS)
def test_fast_is_as_precise_as_stock(stock, job):
    truth = sample(model(dtype=torch.float32), **JOBS[job])
    ours = moded(stock)
    assert error(sample(ours, **JOBS[job]), truth) <= 1.1 * error(sample(stock, **JOBS[job]), truth)
    assert_fast_path(ours)
    assert states(ours)["text_qkv"] == ("active" if NATIVE else "fallback")


def test_off_runs_stock_and_the_last_mode_wins(stock):
    off = moded(moded(stock, "fast"), "off")
    assert torch.equal(sample(off), sample(stock))
    assert last_status(off)["blocks"] == {"pack": 0, "stock": 12}
    assert set(states(off).values()) == {"off"}


def test_counters_leave_out_the_first_use_check():
    ours = moded(model())
    first, first_status = sample(ours), last_status(ours)
    assert torch.equal(sample(ours), first)
    for status in (first_status, last_status(ours)):
        assert status["blocks"] == {"pack": 12, "stock": 0}
        assert status["features"]["qk_norm_rope"]["calls"] == (24 if NATIVE else 0)


@pytest.mark.parametrize("graphs", [True, False])
def test_without_native_kernels_the_result_is_eager(stock, graphs):
    ours = moded(stock, native_kernels=False, cuda_graphs=graphs)
    assert torch.equal(sample(ours), sample(stock))
    assert last_status(ours)["blocks"] == {"pack": 12, "stock": 0}
    assert states(ours)["norm_modulate"] == "off"
    assert states(ours)["cuda_graph"] == (("active" if ON_GPU else "fallback") if graphs else "off")


def test_text_qkv_has_its_own_switch(stock):
    separate = moded(stock, fuse_text_qkv=False)
    assert error(sample(moded(stock)), sample(separate)) < 0.02
    assert_fast_path(separate)
    assert states(separate)["text_qkv"] == "off"


@pytest.mark.parametrize("mode", ["exact", "fast", "8bit"])
def test_five_repeats_and_a_fresh_model_give_the_same_bytes(stock, mode):
    ours = moded(stock, mode)
    first = sample(moded(model(), mode, cuda_graphs=False))
    sample(ours, steps=5)  # another schedule, which leaves other rows in the modulation table
    assert all(torch.equal(sample(ours), first) for _ in range(5))
    assert_fast_path(ours)
