"""Weights that stream, are evicted, or live in a second module tree."""

from contextlib import ExitStack

import comfy.memory_management
import comfy.model_management
import comfy.multigpu
import comfy.ops
import pytest
import torch
from comparing import CLOSE_IN_8_BITS, MODES, assert_differs, assert_matches, follow_stock, narrow
from kernel_cases import ON_GPU, error
from offloading import DYNAMIC, room_for, watching
from sampling import NATIVE, assert_fast_path, moded, sample, states, text
from stock_nodes import lora_file, with_lora

from qwen_fast.model_patch.host import memory
from qwen_fast.model_patch.runtime.state import find_state
from qwen_fast.model_patch.status import last_status
from qwen_fast.tools.seeded import ATTENTION, MLP, MODULATION

BLOCKS = 3
dynamic_only = pytest.mark.skipif(not DYNAMIC, reason="needs dynamic VRAM")


def load(lora=True, **options):
    patcher = narrow(BLOCKS, **options)
    return with_lora(patcher, lora_file(BLOCKS, targets=ATTENTION + MLP + MODULATION)) if lora else patcher


def assert_streamed(patcher):
    assert_fast_path(patcher, graphs=False)
    assert DYNAMIC or patcher.model.model_lowvram
    assert states(patcher)["cuda_graph"] == "fallback" or states(patcher)["streaming"] == "active"


@pytest.mark.parametrize("share", [0.5, 0], ids=["half", "none"])
def test_a_lora_applied_at_each_call_under_offload(share):
    plain = sample(load(lora=False))
    with room_for(share):
        tuned = load()
        follow_stock(tuned, unlike=plain, graphs=False)
        assert_streamed(tuned)
        assert DYNAMIC or tuned.model.lowvram_patch_counter > 0


@pytest.mark.parametrize("format", ["fp8", "fp8_scaled", "int8_convrot"])
def test_exact_follows_a_half_offloaded_8_bit_file_with_a_lora(format):
    with room_for(0.5):
        stock, ours = load(format=format), moded(load(format=format), "exact")
        assert torch.equal(sample(ours, cfg=1.0), sample(stock, cfg=1.0))
        assert_fast_path(ours, graphs=False)


@pytest.mark.parametrize("mode", ["fast", "8bit"] if ON_GPU else ["fast"])
def test_offload_keeps_int8s_rotation_and_its_lora(mode):
    resident = sample(moded(load(format="int8_convrot"), mode), cfg=1.0)
    effect = error(sample(load(lora=False), cfg=1.0), resident)
    with room_for(0.5):
        ours = moded(load(format="int8_convrot"), mode)
        assert error(sample(ours, cfg=1.0), resident) < effect / 4
        assert_streamed(ours)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["fast", "8bit"])
@pytest.mark.parametrize("format", ["bf16", "fp8", "fp8_scaled", "int8_convrot"])
@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=dynamic_only)], ids=["plain", "lora"])
def test_where_a_weight_lives_changes_no_bit(mode, format, lora):
    resident = sample(moded(load(lora, format=format), mode))
    for share in (0.5, 0):
        with room_for(share):
            ours = moded(load(lora, format=format), mode)
            assert torch.equal(sample(ours), resident), share
            assert_streamed(ours)


@pytest.mark.gpu
@pytest.mark.parametrize("share", [0.5, 0])
def test_fast_keeps_stock_s_precision_for_a_lora_on_streamed_fp8(share):
    with room_for(0):
        truth = sample(load(format="fp8", dtype=torch.float32))
    with room_for(share):
        stock, ours = load(format="fp8"), moded(load(format="fp8"))
        sample(stock)  # its very first call adds every LoRA in 16 bits
        assert error(sample(ours), truth) <= 1.1 * error(sample(stock), truth)
        assert_streamed(ours)


@pytest.mark.skipif(DYNAMIC or not NATIVE, reason="needs our kernels, and offloading without dynamic VRAM")
def test_an_offloaded_int8_layer_with_a_lora_may_be_loaded_within_the_run():
    """A ControlNet that starts late makes ComfyUI load its models again."""

    def load_all(args):
        offloading.close()
        comfy.model_management.load_models_gpu(comfy.model_management.loaded_models(only_currently_used=True))
        return args["denoised"]

    job = {"steps": 2, "cfg": 1.0, "size": (32, 32)}
    ours, resident = moded(load(format="int8_convrot")), sample(load(format="int8_convrot"), **job)
    ours.set_model_sampler_post_cfg_function(load_all)
    with ExitStack() as offloading:
        offloading.enter_context(room_for(0))
        assert_matches("fast", sample(ours, **job), resident, CLOSE_IN_8_BITS)
    assert last_status(ours)["features"]["gemm_8bit"]["calls"] > 0


@pytest.mark.gpu
@dynamic_only
@pytest.mark.parametrize("mode", [*MODES, "8bit"])
def test_blocks_replay_whether_they_are_resident_or_stream(mode):
    """ComfyUI places the largest layers first, so what does not fit here is the last block's attention."""
    resident = sample(moded(load(lora=False), mode))
    with room_for(0.95):
        ours = moded(load(lora=False), mode)
        assert torch.equal(sample(ours), resident)
        assert_streamed(ours)
    status = last_status(ours)
    assert 0 < status["features"]["streaming"]["calls"] < status["blocks"]["pack"], status
    assert_fast_path(ours)


@pytest.mark.gpu
@dynamic_only
@pytest.mark.parametrize(("mode", "format"), [("fast", "fp8"), ("8bit", "fp8"), ("8bit", "bf16")])
def test_on_a_small_card_the_blocks_that_stay_are_whole(monkeypatch, mode, format):
    """In ComfyUI's own order, this share holds modulation and some of the MLPs."""
    resident = sample(moded(load(format=format), mode))
    monkeypatch.setattr(memory, "vram_budget", lambda device: 2**30)  # enough for the LoRA's factors
    with room_for(0.65):
        ours = moded(load(format=format), mode)
        assert torch.equal(sample(ours), resident)
        assert_streamed(ours)
    assert last_status(ours)["features"]["streaming"]["calls"] < last_status(ours)["blocks"]["pack"]


@pytest.mark.gpu
@dynamic_only
def test_a_model_is_in_our_order_only_while_we_run(monkeypatch):
    def addresses():
        return [block.get_submodule(name)._v[1] for block in blocks for name in ("attn.to_q", "img_mlp.net.2")]

    def lie_block_by_block(found):
        pairs = sorted(zip(found[::2], found[1::2], strict=True))
        return [address for pair in pairs for address in pair] == sorted(found)

    monkeypatch.setattr(memory, "vram_budget", lambda device: 2**40)
    stock = load()
    blocks, ours = stock.model.diffusion_model.transformer_blocks, moded(stock)
    sample(stock)  # on Hopper, stock's first run in a process differs from its repeats
    expected = sample(stock), sample(ours)
    stocks, during = addresses(), watching(ours, addresses)
    assert not lie_block_by_block(stocks)
    monkeypatch.setattr(memory, "vram_budget", lambda device: 0)
    for _ in range(2):
        for _ in range(3):
            assert torch.equal(sample(ours), expected[1])
            assert_fast_path(ours)
        assert last_status(ours)["graphs"]["captures"] == 0
        assert lie_block_by_block(during[-1])
        assert addresses() == stocks
        assert torch.equal(sample(stock), expected[0])


@pytest.mark.gpu
@dynamic_only
@pytest.mark.parametrize("before", ["nothing", "off", "exact"])
def test_the_blocks_stay_on_a_card_whose_address_range_is_shorter_than_the_model(monkeypatch, before):
    """As on a real card, whose size bounds the range. Modulation is a third of the model."""
    expected = sample(moded(load(), "fast"))
    monkeypatch.setattr(memory, "vram_budget", lambda device: 0)
    with room_for(0.9):
        stock = load()
        if before != "nothing":
            sample(moded(stock, before))
        ours = moded(stock)
        for _ in range(2):
            assert torch.equal(sample(ours), expected)
    assert_fast_path(ours)
    assert last_status(ours)["graphs"]["replays"] == last_status(ours)["blocks"]["pack"]
    assert "streaming" not in states(ours)


@pytest.mark.gpu
@dynamic_only
def test_copies_that_are_put_in_order_later_stay_on_the_card(monkeypatch):
    ours = moded(load(), "8bit")
    monkeypatch.setattr(memory, "vram_budget", lambda device: 2**40)
    expected = [sample(ours) for _ in range(3)][-1]  # by then ComfyUI's pass over the layers is skipped
    monkeypatch.setattr(memory, "vram_budget", lambda device: 2**30)
    assert torch.equal(sample(ours), expected)
    assert_fast_path(ours)


@pytest.mark.gpu
@dynamic_only
@pytest.mark.parametrize("room", [0, 2**40], ids=["rearranged", "in ComfyUI's order"])
def test_running_out_of_memory_inside_a_fetch_leaves_no_layer_on_other_weights(monkeypatch, room):
    monkeypatch.setattr(memory, "vram_budget", lambda device: room)
    stock, resolve = load(), comfy.ops.resolve_cast_module_with_vbar
    sample(stock)  # on Hopper, stock's first run in a process differs from its repeats
    expected, ours = (sample(stock), sample(moded(load()))), moded(stock)
    victim = stock.model.diffusion_model.transformer_blocks[1].attn.to_q

    def short_of_memory(layer, *args, **kwargs):
        if layer is victim:
            raise torch.OutOfMemoryError("out of memory")
        return resolve(layer, *args, **kwargs)

    with monkeypatch.context() as failing:
        failing.setattr(comfy.ops, "resolve_cast_module_with_vbar", short_of_memory)
        with pytest.raises(torch.OutOfMemoryError):
            sample(ours)
    assert not hasattr(victim, "_prefetch")
    assert torch.equal(sample(stock), expected[0])
    assert torch.equal(sample(ours), expected[1])
    assert_fast_path(ours)


@pytest.mark.parametrize("mode", MODES)
def test_eviction_in_the_middle_of_a_run(mode):
    def run(patcher):
        steps = []

        def evict(args):
            steps.append(None)
            if len(steps) == 3:
                assert patcher.partially_unload(patcher.offload_device, patcher.loaded_size() // 2) > 0
            return args["denoised"]

        patcher.set_model_sampler_post_cfg_function(evict)
        return sample(patcher, steps=6)

    ours = moded(load(), mode)
    assert_matches(mode, run(ours), run(load()))
    assert_fast_path(ours, graphs=False)


EVICTIONS = {
    "unloaded": lambda patcher: comfy.model_management.unload_all_models(),
    "half evicted": lambda patcher: patcher.partially_unload(patcher.offload_device, patcher.loaded_size() // 2),
    "all evicted": lambda patcher: patcher.partially_unload(patcher.offload_device, 1e32),
}


@pytest.mark.parametrize("mode", [*MODES, "8bit"] if ON_GPU else MODES)
def test_eviction_between_prompts_leaves_no_stale_address(mode):
    """Another model then takes the freed memory, as a text encoder does. The first prompt returns, for its graphs."""
    prompts = [text(9), text(14, seed=3)]
    fresh = moded(load(), mode)
    expected = [sample(fresh, prompt) for prompt in prompts]
    ours = moded(load(), mode)
    sample(ours, prompts[0])
    for name, evict in EVICTIONS.items():
        evict(ours)
        sample(narrow(1, seed=9), steps=1, cfg=1.0)
        for prompt, result in zip(prompts, expected, strict=True):
            assert torch.equal(sample(ours, prompt), result), name
            assert_fast_path(ours)


@pytest.mark.parametrize("mode", [*MODES, "8bit"])
def test_unloading_gives_back_all_scratch_memory_and_graphs(mode):
    ours = moded(load(lora=False), mode)
    for side in (32, 96, 64):
        sample(ours, size=(side, side), cfg=1.0)
    state = find_state(ours.model.diffusion_model)
    assert state.arena.size > 0
    comfy.model_management.unload_all_models()
    assert (state.arena.size, len(state.graphs)) == (0, 0)


@pytest.mark.parametrize(
    ("format", "lora", "vram", "on_stock"),
    [("fp8", True, 0, True), ("fp8", True, 2**40, False), ("fp8", False, 0, False), ("bf16", True, 0, False)],
)
def test_exact_runs_stock_where_its_buffers_could_change_the_picture(monkeypatch, format, lora, vram, on_stock):
    expected = sample(load(format=format, lora=lora))
    monkeypatch.setattr(memory, "vram_budget", lambda device: vram)
    ours = moded(load(format=format, lora=lora), "exact")
    assert torch.equal(sample(ours), expected)
    status = last_status(ours)
    assert (status["blocks"]["pack"] == 0, status["blocks"]["stock"] > 0) == (on_stock, on_stock)
    assert ("does not fit on the card" in status["summary"]) == on_stock
    assert (find_state(ours.model.diffusion_model) is None) == on_stock


def test_scratch_memory_that_no_graph_needs_leaves_comfyui_its_room(monkeypatch):
    ours = moded(load(lora=False), "exact", cuda_graphs=False)
    expected = sample(ours)
    assert find_state(ours.model.diffusion_model).arena.unevictable > 0
    monkeypatch.setattr("qwen_fast.model_patch.runtime.state.SMALL_ARENA", 0)
    assert torch.equal(sample(ours), expected)
    assert find_state(ours.model.diffusion_model).arena.size == 0


SECOND_TREES = {
    "without dynamic VRAM": lambda patcher: patcher.clone(disable_dynamic=True, force_deepcopy=not DYNAMIC),
    "deep clone": lambda patcher: patcher.deepclone_multigpu(),
}


@pytest.mark.parametrize("kind", SECOND_TREES)
@pytest.mark.parametrize("mode", MODES)
def test_a_second_module_tree_runs_on_its_own_weights(mode, kind):
    first = moded(load(lora=False), mode)
    plain = sample(first)
    second = with_lora(SECOND_TREES[kind](first), lora_file(BLOCKS, targets=ATTENTION + MODULATION))
    assert second.model is not first.model
    expected = sample(moded(second, "off"))
    assert_differs(expected, plain)
    for _ in range(2):
        assert_matches(mode, sample(second), expected)
        assert_fast_path(second)
        assert torch.equal(sample(first), plain)
    assert find_state(first.model.diffusion_model) is not find_state(second.model.diffusion_model)


@pytest.mark.parametrize("mode", MODES)
def test_a_multi_gpu_clone_runs_our_block_on_its_worker_thread(monkeypatch, mode):
    """With one device, ComfyUI hands every call to the clone. Graphs are off, as they are with several cards."""
    pool = comfy.multigpu.MultiGPUThreadPool
    monkeypatch.setattr(comfy.multigpu, "MultiGPUThreadPool", lambda devices: pool(devices[:1]))
    shared = load(lora=False)
    clone = shared.deepclone_multigpu()
    clone.is_multigpu_base_clone = True
    shared.set_additional_models("multigpu", [clone])
    ours = moded(with_lora(shared, lora_file(BLOCKS, targets=ATTENTION + MLP + MODULATION)), mode, cuda_graphs=False)
    expected = sample(load())
    for _ in range(2):
        assert_matches(mode, sample(ours), expected)
        assert_fast_path(ours, graphs=False)
    assert find_state(clone.model.diffusion_model).verdicts
