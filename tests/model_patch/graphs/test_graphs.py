import ctypes
import gc
import os

import comfy.model_management
import comfy.sd
import pytest
import torch
from sampling import HEADS, assert_fast_path, moded, model, sample, states, text

from qwen_fast.model_patch.graphs import buffer, store
from qwen_fast.model_patch.graphs.capture import Recorder
from qwen_fast.model_patch.qwen_image import block
from qwen_fast.model_patch.runtime.state import find_state
from qwen_fast.model_patch.status import last_status
from qwen_fast.tools.seeded import ATTENTION, MODULATION, seeded_lora

pytestmark = pytest.mark.gpu
keeps_workspaces = pytest.mark.skipif(torch.__version__ >= "2.15", reason="this PyTorch keeps no cuBLAS workspaces")


def state(patcher):
    return find_state(patcher.model.diffusion_model)


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("mode", ["exact", "fast"])
def test_replay_equals_no_replay_for_both_cfg_passes(mode, native):
    stock = model()
    expected = [sample(moded(stock, mode, native_kernels=native, cuda_graphs=False), seed=seed) for seed in (1, 2)]
    ours = moded(stock, mode, native_kernels=native)
    assert torch.equal(sample(ours, seed=1), expected[0])
    shared = mode == "fast" and native  # its padded text gives both prompts one shape
    assert last_status(ours)["graphs"] == ({"captures": 2, "replays": 10} if shared else {"captures": 4, "replays": 8})
    assert torch.equal(sample(ours, seed=2), expected[1])
    assert last_status(ours)["graphs"] == {"captures": 0, "replays": 12}


def test_thirty_prompt_lengths_keep_a_bounded_number_of_graphs(monkeypatch):
    monkeypatch.setattr(store, "MAX_KEPT_GRAPHS", 24)
    stock = model()
    ours = moded(stock, "exact")
    results = []
    for tokens in range(7, 37):
        results.append(sample(ours, text(tokens)))
        assert_fast_path(ours)
        assert len(state(ours).graphs) <= 24
    assert all(torch.equal(sample(stock, text(7 + index)), result) for index, result in enumerate(results))


@pytest.mark.parametrize("mode", ["exact", "fast"])
def test_a_size_in_use_keeps_its_graphs_while_others_come_and_go(monkeypatch, mode):
    """Freeing a graph must leave the others their cuBLAS workspace."""
    kept = 2 * 4 + (mode == "exact")  # two sizes, and exact's graph of the modulation
    monkeypatch.setattr(store, "MAX_KEPT_GRAPHS", kept)
    ours, usual = moded(model(), mode), {"size": (512, 512), "cfg": 1.0}
    expected = [sample(ours, **usual) for _ in range(2)][-1]
    for side in (256, 288, 320, 256):
        sample(ours, size=(side, side), cfg=1.0)
        assert (last_status(ours)["graphs"]["captures"], len(state(ours).graphs)) == (2, kept)
        assert torch.equal(sample(ours, **usual), expected)
        assert last_status(ours)["graphs"] == {"captures": 0, "replays": 6}


def test_in_fast_a_new_prompt_length_replays_the_last_one_s_graphs():
    ours = moded(model())
    sample(ours, text(40))
    result = sample(ours, text(23))
    assert last_status(ours)["graphs"] == {"captures": 0, "replays": 12}
    assert torch.equal(result, sample(moded(model(), cuda_graphs=False), text(23)))


def test_graphs_follow_loras_and_unloading():
    stock = model()
    tuned = comfy.sd.load_lora_for_models(stock, None, seeded_lora(2, HEADS), 1.0, 0)[0]
    expected = [sample(stock), sample(tuned)]
    ours = [moded(stock, "exact"), moded(tuned, "exact")]
    for turn in range(6):
        assert torch.equal(sample(ours[turn % 2]), expected[turn % 2])
        assert_fast_path(ours[turn % 2])
        if turn == 3:
            comfy.model_management.unload_all_models()
            assert (state(stock).arena.size, len(state(stock).graphs)) == (0, 0)


def during_capture(monkeypatch, action):
    feed_forward = block._feed_forward

    def disturbed(*args):
        feed_forward(*args)
        if torch.cuda.is_current_stream_capturing():
            action()

    monkeypatch.setattr(block, "_feed_forward", disturbed)


def fail_holding_a_tensor():
    held = torch.zeros(1000, device="cuda")
    raise ValueError(f"holding {len(held)} values")


@pytest.mark.parametrize("fault", [fail_holding_a_tensor, torch.cuda.synchronize], ids=["error", "invalidated"])
def test_a_failed_capture_falls_back_and_leaves_cuda_usable(monkeypatch, fault):
    stock = model()
    ours, expected = moded(stock, "exact"), sample(stock)
    with monkeypatch.context() as patched:
        during_capture(patched, fault)
        assert torch.equal(sample(ours), expected)
    assert states(ours)["cuda_graph"] == "fallback"
    assert "capture failed" in last_status(ours)["features"]["cuda_graph"]["reason"]
    assert torch.randn(4, device="cuda").isfinite().all()
    assert torch.equal(sample(ours), expected)
    assert_fast_path(ours)


@pytest.mark.parametrize("stream", ["text", "image"])
def test_a_capture_with_a_branch_survives_being_invalidated_and_blames_no_kernel(monkeypatch, stream):
    """As dynamic VRAM does it on a full card: the call fails unseen, and the next launch is the first to tell."""
    feed_forward, driver = block._feed_forward, ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")

    def invalidated(context, number, layers, rows):
        if torch.cuda.is_current_stream_capturing() and rows.is_text == (stream == "text"):
            driver.cuCtxSynchronize()
        feed_forward(context, number, layers, rows)

    ours, expected = moded(model(format="fp8")), sample(moded(model(format="fp8"), cuda_graphs=False))
    with monkeypatch.context() as patched:
        patched.setattr(block, "_feed_forward", invalidated)
        assert torch.equal(sample(ours), expected)
    assert [name for name, value in states(ours).items() if value == "fallback"] == ["cuda_graph"]
    assert torch.equal(sample(ours), expected)
    assert_fast_path(ours)


def test_a_cancel_during_capture_leaves_the_next_image_clean(monkeypatch):
    stock = model()
    ours, expected = moded(stock, "exact"), sample(stock)
    with monkeypatch.context() as patched:
        during_capture(patched, comfy.model_management.interrupt_current_processing)
        with pytest.raises(comfy.model_management.InterruptProcessingException):
            sample(ours)
    assert torch.equal(sample(ours), expected)
    assert_fast_path(ours)


@pytest.mark.parametrize("file", ["fp8", "int8_convrot"])
def test_text_on_its_own_branch_of_a_graph_changes_no_bit(monkeypatch, file):
    branches, branch = [], Recorder.branch
    monkeypatch.setattr(Recorder, "branch", lambda self: branches.append(1) or branch(self))
    job, stock = {"size": (512, 384), "batch": 2, "steps": 6}, model(format=file)
    ours = moded(stock)
    assert torch.equal(sample(ours, **job), sample(moded(stock, cuda_graphs=False), **job))
    assert len(branches) == 4


def test_an_fp8_file_with_a_lora_captures_right_after_an_unload():
    """The call that loads a LoRA gets 16-bit weights, and the capture that follows gets fp8."""

    def tuned():
        return comfy.sd.load_lora_for_models(model(format="fp8"), None, seeded_lora(2, HEADS), 1.0, 0)[0]

    ours, expected = moded(tuned(), "exact"), sample(tuned(), cfg=1.0)
    sample(ours, cfg=1.0)
    comfy.model_management.unload_all_models()
    assert torch.equal(sample(ours, cfg=1.0), expected)
    assert_fast_path(ours)
    assert states(ours)["weight_upcast"] == "active"


def test_norm_weights_of_another_type_stay_on_kernels_and_graphs():
    stock = model(format="fp8")
    for module in stock.model.diffusion_model.transformer_blocks:
        for norm in (module.attn.norm_q, module.attn.norm_added_k):
            norm.weight = torch.nn.Parameter(norm.weight.float(), requires_grad=False)
            norm.weight_comfy_model_dtype = torch.float32
    expected, ours = sample(moded(stock, cuda_graphs=False)), moded(stock)
    assert torch.equal(sample(ours), expected)
    assert_fast_path(ours)


@keeps_workspaces
@pytest.mark.parametrize("mode", ["exact", "fast"])
def test_graphs_are_recorded_anew_when_pytorch_frees_the_cublas_workspace(mode):
    ours, job = moded(model(), mode), {"size": (512, 512)}
    expected = [sample(ours, **job) for _ in range(2)][-1]
    torch._C._cuda_clearCublasWorkspaces()
    bystanders = [torch.full((size,), 7, dtype=torch.uint8, device="cuda") for size in (2**20, 2**25) * 8]
    assert torch.equal(sample(ours, **job), expected)
    assert last_status(ours)["graphs"]["captures"] > 0
    assert all(bool((x == 7).all()) for x in bystanders)
    sample(ours, **job)
    assert last_status(ours)["graphs"]["captures"] == 0


@keeps_workspaces
@pytest.mark.skipif(torch.cuda.device_count() > 1, reason="with several cards they are never freed")
@pytest.mark.parametrize("foreign_graph", [False, True])
def test_unloading_frees_cublas_workspaces_unless_a_graph_may_point_at_one(foreign_graph):
    ours, other_pack = moded(model()), Recorder(torch.device("cuda", 0))
    sample(ours)
    assert_fast_path(ours)
    graphs = [other_pack.record(torch.ones(1, device="cuda").neg_)] if foreign_graph else []
    other_pack.has_its_workspace()
    gc.collect()  # earlier tests' graphs
    comfy.model_management.unload_all_models()
    assert other_pack.has_its_workspace() == bool(graphs)
    other_pack.close()


@keeps_workspaces
@pytest.mark.skipif(torch.cuda.device_count() > 1, reason="with several cards they are never freed")
def test_a_model_that_is_dropped_without_unloading_frees_cublas_workspaces():
    comfy.model_management.unload_all_models()
    ours, bystander = moded(model()), Recorder(torch.device("cuda", 0))
    sample(ours)
    assert_fast_path(ours)
    gc.collect()  # earlier tests' models
    bystander.has_its_workspace()
    del ours
    gc.collect()
    assert not bystander.has_its_workspace()
    bystander.close()


def test_recorders_that_are_dropped_without_closing_leave_one_workspace():
    allocated = []
    gc.collect()  # earlier tests' models
    for _ in range(3):
        Recorder(torch.device("cuda", 0))
        allocated.append(torch.cuda.memory_allocated())
    assert len(set(allocated)) == 1


def test_a_second_lap_over_growing_sizes_captures_nothing():
    ours, sizes = moded(model()), [(1664, 928), (928, 1664), (1584, 1056), (1472, 1136), (1328, 1328)]
    first = [sample(ours, size=size, cfg=1.0) for size in sizes]
    for size, expected in zip(sizes, first, strict=True):
        assert torch.equal(sample(ours, size=size, cfg=1.0), expected)
        assert last_status(ours)["graphs"]["captures"] == 0


def test_comfyui_can_take_the_arena_and_the_tables_while_the_graphs_stay(monkeypatch):
    monkeypatch.setattr(buffer, "SMALLEST_PAGED", 0)
    lora = seeded_lora(2, HEADS, targets=ATTENTION + MODULATION)
    ours = moded(comfy.sd.load_lora_for_models(model(format="fp8"), None, lora, 1.0, 0)[0])
    if not ours.is_dynamic():
        pytest.skip("needs dynamic VRAM")
    expected, kept = sample(ours), state(ours)
    kept.loras.buffer.hold(1)
    assert kept.loras.buffer.pages._range.free_memory(2**40) == 0  # nothing is taken within a run
    kept.finish()
    for held in (*kept.arena._buffers.values(), kept.loras.buffer, kept.modulation.buffer):
        assert held.pages._range.free_memory(2**40) > 0
        assert held.size == 0
    assert torch.equal(sample(ours), expected)
    assert last_status(ours)["graphs"] == {"captures": 0, "replays": 12}
