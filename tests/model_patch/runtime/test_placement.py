"""What stays off the card. Without dynamic VRAM, a stand-in gives the layers their addresses."""

import json
from itertools import pairwise

import pytest
from comfy.patcher_extension import WrappersMP
from offloading import DYNAMIC
from sampling import BRIEF, assert_fast_path, moded, model, sample, states
from stand_ins import AddressRange

from qwen_fast.model_patch.host import memory
from qwen_fast.model_patch.host.residency import WeightSource, is_streamed
from qwen_fast.model_patch.linear.decision import Decision
from qwen_fast.model_patch.linear.formats.protocol import Role
from qwen_fast.model_patch.runtime import placement
from qwen_fast.model_patch.runtime.blocks import layer_name
from qwen_fast.model_patch.status import last_status

pytestmark = pytest.mark.kernels
WATCHED = ("img_mod.1", "txt_mod.1", "attn.to_q", "attn.to_k", "attn.add_q_proj")


def layer(patcher, name):
    return patcher.model.diffusion_model.transformer_blocks[0].get_submodule(name)


@pytest.fixture
def stock(monkeypatch):
    patcher = model(1)
    if not DYNAMIC:
        monkeypatch.setattr(type(patcher), "is_dynamic", lambda self: True)
        pages = AddressRange()
        for name in WATCHED:
            pages.hold(layer(patcher, name))
    return patcher


def off_card(patcher, before_forward=lambda: None):
    """Samples, and names the watched layers that had no room on the card as the last forward ended."""
    found = set()

    def watch(executor, *args, **kwargs):
        before_forward()
        output = executor(*args, **kwargs)
        found.clear()
        found.update(name for name in WATCHED if is_streamed([WeightSource(layer(patcher, name))], patcher.load_device))
        return output

    patcher.remove_wrappers_with_key(WrappersMP.DIFFUSION_MODEL, "watch")
    patcher.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, "watch", watch)
    sample(patcher, **BRIEF | {"steps": 1})
    assert_fast_path(patcher, graphs=False)
    return found


def test_modulation_leaves_the_card_only_when_the_rest_needs_its_room(stock, monkeypatch):
    ours = moded(stock)
    monkeypatch.setattr(memory, "vram_budget", lambda device: 2**40)
    assert off_card(ours) == set()
    monkeypatch.setattr(memory, "vram_budget", lambda device: 0)
    assert off_card(ours) == {"img_mod.1", "txt_mod.1"}
    assert "off the card" in last_status(ours)["notes"][0]
    assert not is_streamed([WeightSource(layer(ours, "img_mod.1"))], ours.load_device)


@pytest.mark.parametrize("blocks", [32, 60])
def test_however_many_blocks_fit_the_others_lie_evenly_among_them(blocks):
    decisions = {layer_name(number, "attn.to_q"): Decision(number, Role.IMAGE, None) for number in range(blocks)}
    order = list(placement._in_order(decisions))
    assert order[0] == 0
    for resident in range(1, blocks):
        for part in (order[:resident], order[resident:]):
            widest = max(after - before for before, after in pairwise([-1, *sorted(part), blocks]))
            assert widest <= 2.5 * blocks / len(part)


def test_addresses_that_we_do_not_know_leave_the_placing_to_comfyui(stock, monkeypatch):
    monkeypatch.setattr(memory, "vram_budget", lambda device: 0)
    monkeypatch.setattr(layer(stock, "attn.to_q"), "_v_generation", 1, raising=False)
    ours = moded(stock)
    assert off_card(ours) == set()
    assert states(ours)["memory_plan"] == "fallback"
    assert "_v_generation" in json.dumps(last_status(ours))
    assert not last_status(ours)["notes"]


def test_a_hooked_layer_gets_no_copy_and_stays_on_the_card(stock, monkeypatch):
    monkeypatch.setattr(memory, "vram_budget", lambda device: 2**40)
    ours, calls = moded(stock, "8bit"), []
    assert off_card(ours) == {"attn.to_q", "attn.to_k"}
    layer(ours, "attn.to_k").register_forward_hook(lambda *_: calls.append(1))
    assert off_card(ours) == {"attn.to_q"}
    assert calls
    assert states(ours)["gemm_8bit"] == "fallback"


def test_a_layer_that_is_hooked_within_the_run_comes_back(stock, monkeypatch):
    monkeypatch.setattr(memory, "vram_budget", lambda device: 2**40)
    ours = moded(stock, "8bit")
    assert off_card(ours, lambda: layer(ours, "attn.to_k").register_forward_hook(lambda *_: None)) == {"attn.to_q"}
