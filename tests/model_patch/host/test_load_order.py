"""What GGUF's patcher puts on the card, and what we leave alone when another pack places the layers."""

import json
from contextlib import ExitStack
from types import SimpleNamespace

import comfy.model_management
import comfy.model_patcher
import pytest
import torch
from comfy.patcher_extension import CallbacksMP, WrappersMP
from comparing import assert_differs, assert_matches
from gguf_models import gguf_model, with_lora
from host_changes import edit_source
from kernel_cases import ON_GPU
from sampling import BRIEF, assert_fast_path, moded, model, sample, states

from qwen_fast.kernels import probes
from qwen_fast.model_patch import preparation
from qwen_fast.model_patch.host import memory
from qwen_fast.model_patch.linear import uploader
from qwen_fast.model_patch.linear.decision import PLACED_BY_ANOTHER_PACK
from qwen_fast.model_patch.linear.lora_factors import LoraFactors
from qwen_fast.model_patch.report.counters import Report
from qwen_fast.model_patch.runtime import placement
from qwen_fast.model_patch.runtime.state import find_state
from qwen_fast.model_patch.settings import Settings
from qwen_fast.model_patch.status import last_status
from qwen_fast.tools.seeded import MODULATION

BLOCKS = 3
TYPES = ["Q4_K"]
FIRST_TO_STREAM = (1, 2, 0)
GROWTH = LoraFactors.growth


@pytest.fixture(autouse=True)
def _a_small_card(monkeypatch):
    """The workflow does not fit, and narrow LoRAs do. Planning launches no kernel, so a CPU may pass for a card."""
    monkeypatch.setattr(memory, "vram_budget", lambda device: 2**30)
    monkeypatch.setattr(placement, "USUAL_ARENA", 0)
    monkeypatch.setattr(placement, "SLOTS", 0)
    monkeypatch.setattr(LoraFactors, "growth", lambda *_: 0)
    if not ON_GPU:
        monkeypatch.setattr(probes, "native_refusal", lambda device, dtype: None)


def linears(patcher):
    """By block number and name."""
    blocks = patcher.model.diffusion_model.transformer_blocks
    found = ((number, *named) for number, block in enumerate(blocks) for named in block.named_modules())
    return {(number, name): layer for number, name, layer in found if isinstance(layer, torch.nn.Linear)}


def off_card(patcher):
    off = {key for key, layer in linears(patcher).items() if not getattr(layer, "comfy_patched_weights", False)}
    assert not ON_GPU or off == {key for key, layer in linears(patcher).items() if not layer.weight.is_cuda}
    return off


def modulation(patcher):
    return {key for key in linears(patcher) if key[1] in MODULATION}


def room_without(patcher, streamed):
    """Bytes for all but modulation and that many blocks."""
    gone = [
        layer for (n, name), layer in linears(patcher).items() if name in MODULATION or n in FIRST_TO_STREAM[:streamed]
    ]
    return patcher.model_size() - sum(layer.weight.nbytes for layer in gone)


def load(patcher, room, mode="fast"):
    """As a run does, where ComfyUI allows the model `room` bytes. Returns what was planned."""
    guider = SimpleNamespace(model_patcher=patcher, model_options={"transformer_options": {}})
    with ExitStack() as run:
        prepared = preparation.prepare(Settings(mode), guider, run, Report())
        guider.model_patcher.partially_load(patcher.load_device, room - patcher.loaded_size())
    return prepared


@pytest.mark.parametrize("streams", [0, 2])
@pytest.mark.parametrize("stock_share", [0, 0.5, 2], ids=["first", "after a partial load", "after a whole load"])
def test_whole_blocks_are_loaded_and_modulation_is_not(monkeypatch, stock_share, streams):
    monkeypatch.setattr(comfy.model_management, "NUM_STREAMS", streams)
    stock = gguf_model(BLOCKS, TYPES)
    if stock_share:
        stock.partially_load(stock.load_device, stock_share * stock.model_size())
    for streamed in (0, 1, 2, 0):
        room = room_without(stock, streamed)
        load(with_lora(stock), room)
        assert off_card(stock) == modulation(stock) | {
            key for key in linears(stock) if key[0] in FIRST_TO_STREAM[:streamed]
        }
        assert stock.loaded_size() <= room
    load(stock, 1e32)
    assert off_card(stock) == modulation(stock)
    stock.partially_load(stock.load_device, 1e32)
    assert off_card(stock) == set()


@pytest.mark.parametrize("lora", [False, True], ids=["plain", "after a LoRA"])
@pytest.mark.parametrize("follower", ["stock", "exact"])
def test_a_load_in_comfyui_s_order_does_not_come_on_top_of_ours(follower, lora):
    stock, untouched = gguf_model(BLOCKS, TYPES), gguf_model(BLOCKS, TYPES)
    room = room_without(stock, 1)
    untouched.partially_load(untouched.load_device, room)
    load(with_lora(stock) if lora else stock, room)
    assert off_card(stock) != off_card(untouched)
    if follower == "stock":
        stock.partially_load(stock.load_device, room - stock.loaded_size())
    else:
        load(stock, room, follower)
    assert off_card(stock) == off_card(untouched)
    assert stock.loaded_size() == untouched.loaded_size()


def test_room_is_left_for_the_arena_and_for_lora_factors(monkeypatch):
    monkeypatch.setattr(placement, "USUAL_ARENA", 2**30)
    monkeypatch.setattr(LoraFactors, "growth", GROWTH)
    stock = gguf_model(BLOCKS, TYPES)
    room = room_without(stock, 0) + placement.USUAL_ARENA
    load(stock, room)
    assert off_card(stock) == modulation(stock)
    load(with_lora(stock), room)
    assert {number for number, _ in off_card(stock) - modulation(stock)} == {FIRST_TO_STREAM[0]}


def test_room_is_left_for_slots_only_if_a_block_streams(monkeypatch):
    monkeypatch.setattr(placement, "SLOTS", 1)
    stock = gguf_model(BLOCKS, TYPES)
    for short, streaming in [(0, set()), (1, {1, 2})]:
        load(stock, room_without(stock, short))
        assert {number for number, _ in off_card(stock) - modulation(stock)} == streaming


def test_a_second_run_loads_nothing(monkeypatch):
    stock, loads = gguf_model(BLOCKS, TYPES), []
    original = type(stock).load
    monkeypatch.setattr(type(stock), "load", lambda *args, **kwargs: loads.append(original(*args, **kwargs)))
    for strength in (1.0, 0.5):
        assert load(with_lora(stock, strength), room_without(stock, 1)).loras
    assert len(loads) == 1


def test_modulation_off_the_card_still_gets_a_patch_that_stays_with_the_loader():
    stock = with_lora(gguf_model(BLOCKS, TYPES), targets=MODULATION, style="lokr")
    load(stock, 1e32)
    assert (
        off_card(stock) == modulation(stock) == {key for key, layer in linears(stock).items() if layer.weight.patches}
    )


def test_a_layer_with_a_baked_patch_stays_on_the_card_and_gets_it_once():
    stock = gguf_model(BLOCKS, TYPES).clone()
    layer = linears(stock)[0, "img_mod.1"]
    before = torch.tensor(layer.bias.tolist())
    stock.add_patches({"diffusion_model.transformer_blocks.0.img_mod.1.bias": (torch.ones_like(before),)})
    load(stock, 1e32)
    assert off_card(stock) == modulation(stock) - {(0, "img_mod.1")}
    stock.partially_load(stock.load_device, 1e32)
    assert layer.bias.tolist() == (before + 1).tolist()


def as_a_wrapped_class(patcher, monkeypatch):
    original = type(patcher).partially_load
    monkeypatch.setattr(type(patcher), "partially_load", lambda *args, **kwargs: original(*args, **kwargs))


def as_block_swap(patcher, monkeypatch):
    patcher.add_callback(CallbacksMP.ON_LOAD, lambda *_: None)


def as_a_filtered_list(patcher, monkeypatch):
    original = patcher._load_list
    patcher._load_list = lambda *args, **kwargs: original(*args, **kwargs)


every_placer = pytest.mark.parametrize("placer", [as_a_wrapped_class, as_block_swap, as_a_filtered_list])


@every_placer
def test_another_packs_placement_gets_no_order_and_no_factors_of_ours(monkeypatch, placer):
    stock = with_lora(gguf_model(BLOCKS, TYPES))
    placer(stock, monkeypatch)
    assert not load(stock, 1e32).loras
    assert off_card(stock) == set()
    assert all(layer.weight.patches for layer in linears(stock).values())


@every_placer
def test_another_packs_placement_gets_no_8_bit_copies(monkeypatch, placer):
    stock = model(BLOCKS, disable_dynamic=True)
    placer(stock, monkeypatch)
    ((_, _, plan, _),) = load(stock, 1e32, "8bit").cards.values()
    assert plan.copies is None
    assert plan.decisions["transformer_blocks.1.attn.to_q"].why_16_bit is PLACED_BY_ANOTHER_PACK


def register_patched_safetensor_modelpatcher(monkeypatch):
    """What DisTorch does to ComfyUI, under this name, when any loader of its is used."""
    original = comfy.model_patcher.ModelPatcher.partially_load

    def new_partially_load(self, *args, **kwargs):
        return original(self, *args, **kwargs)

    monkeypatch.setattr(comfy.model_patcher.ModelPatcher, "partially_load", new_partially_load)


def test_distorch_takes_only_the_models_that_it_has_marked(monkeypatch):
    register_patched_safetensor_modelpatcher(monkeypatch)
    plain, marked = (with_lora(gguf_model(BLOCKS, TYPES)) for _ in range(2))
    marked.model._distorch_v2_meta = {}
    assert load(plain, 1e32).loras
    assert off_card(plain) == modulation(plain)
    assert not load(marked, 1e32).loras
    assert off_card(marked) == set()


def allow(monkeypatch, room):
    def model_load(loaded, memory=0, **options):
        return original(loaded, room - loaded.model_loaded_memory() or 0.1, **options)

    original = comfy.model_management.LoadedModel.model_load
    monkeypatch.setattr(comfy.model_management.LoadedModel, "model_load", model_load)


def loading_a_clone(executor, patcher, *args, **kwargs):
    """As KJNodes' Model Memory Usage Factor Override does."""
    return executor(patcher.clone(), *args, **kwargs)


@pytest.mark.kernels
def test_a_clone_that_another_pack_loads_is_placed_as_ours(monkeypatch):
    ours = moded(gguf_model(BLOCKS, TYPES))
    ours.add_wrapper_with_key(WrappersMP.PREPARE_SAMPLING, "another pack", loading_a_clone)
    allow(monkeypatch, room := room_without(ours, 1))
    sample(ours, **BRIEF)
    assert_fast_path(ours, graphs=False)
    assert off_card(ours) == modulation(ours) | {key for key in linears(ours) if key[0] == FIRST_TO_STREAM[0]}
    assert ours.loaded_size() <= room
    assert "off the card" in last_status(ours)["notes"][0]


ONE_MORE_SORT_KEY = {
    "_load_list": {"(module_offload_mem,)": "(0, module_offload_mem)"},
    "load": {"m, params = x": "m, params = x[1:]", "x1[1]": "x1[2]"},
    "partially_unload": {"self._load_list()": "[entry[1:] for entry in self._load_list()]"},
}


@pytest.mark.kernels
def test_a_list_with_one_more_sort_key_is_loaded_in_comfyui_s_way(monkeypatch):
    stock, ours = gguf_model(BLOCKS, TYPES), moded(gguf_model(BLOCKS, TYPES))
    for method, changes in ONE_MORE_SORT_KEY.items():
        edit_source(monkeypatch, comfy.model_patcher.ModelPatcher, method, changes)
    allow(monkeypatch, room_without(stock, 1))
    assert_matches("fast", sample(ours, **BRIEF), sample(stock, **BRIEF))
    assert_fast_path(ours, graphs=False)
    assert ours.loaded_size() == stock.loaded_size() > 0
    assert states(ours)["memory_plan"] == "fallback"
    assert "lists layers otherwise" in json.dumps(last_status(ours))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["fast", "8bit"])
def test_all_blocks_replay_and_offloading_changes_no_bit(monkeypatch, mode):
    plain = gguf_model(BLOCKS, TYPES)
    stock = with_lora(plain)
    without, expected, ours = sample(plain, cfg=1.0), sample(stock, cfg=1.0), moded(stock, mode)
    assert_differs(expected, without)
    sample(ours, cfg=1.0)
    resident = sample(ours, cfg=1.0)
    assert_matches(mode, resident, expected)
    assert_fast_path(ours)
    assert off_card(stock) == modulation(stock)
    assert last_status(ours)["graphs"]["replays"] == last_status(ours)["blocks"]["pack"] == 3 * BLOCKS

    with monkeypatch.context() as smaller:
        allow(smaller, room_without(stock, 1))
        uploads, uploading = [], uploader._RingBuffers.uploading
        smaller.setattr(
            uploader._RingBuffers, "uploading", lambda rings, parts: uploads.append(1) or uploading(rings, parts)
        )
        assert torch.equal(sample(ours, cfg=1.0), resident)
    assert (FIRST_TO_STREAM[0], "attn.to_q") in off_card(stock)
    if ON_GPU:  # on a CPU an offloaded layer is where it was
        assert last_status(ours)["graphs"]["replays"] == 3 * BLOCKS - 1  # the first call in a slot runs eagerly
        assert len(uploads) >= 3 * 12  # steps, and a block's layers
        assert find_state(stock.model.diffusion_model).slots.uploader._rings is None
        assert states(ours)["cuda_graph"] == states(ours)["streaming"] == "active"
    assert torch.equal(sample(plain, cfg=1.0), without)
    assert torch.equal(sample(stock, cfg=1.0), expected)
