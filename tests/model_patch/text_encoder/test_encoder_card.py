"""Full-width layers on a card: native kernels, real graphs, and ComfyUI's real loading and streaming."""

import comfy.model_management
import pytest
import torch
from encoders import PROMPT, WIDE, clip, edit, encode, network, ours, picture, with_lora
from kernel_cases import error
from offloading import DYNAMIC, room_for

from qwen_fast.kernels import compiling
from qwen_fast.model_patch.text_encoder import encoding

pytestmark = pytest.mark.gpu
LIMIT = 0.01
PICTURE = picture(0, 364, 420)  # as large as an edit's, with windows of four sizes


def checked(fast, *case, blocks=2):
    values, report = encode(fast, *case)
    assert (report["blocks"], report["reason"]) == (blocks, None)
    return values, report


@pytest.mark.parametrize("fp8", [True, False])
def test_graphs_replay_for_new_prompts_and_after_an_eviction(fp8):
    stock = clip(WIDE, fp8)
    fast, texts = ours(stock), ["A fox." + " Yes." * count for count in range(4)]
    results = [checked(fast, text) for text in texts]
    assert [report["replays"] for _, report in results] == [0, 2, 2, 2]
    fast.patcher.partially_unload(fast.patcher.offload_device, 1e32)
    for _ in range(2):
        values, report = checked(fast, texts[0])
        assert torch.equal(values, results[0][0])
    assert report["replays"] == 2
    for text, (values, _) in zip(texts, results, strict=True):
        assert error(values, encode(stock, text)[0]) < LIMIT


def test_the_first_prompt_compiles_its_kernels_together_and_later_ones_do_not(monkeypatch):
    built, launcher = set(), compiling._launcher
    monkeypatch.setattr(compiling, "_launcher", lambda kernel, *rest: launcher(kernel, *rest) and built.add(kernel))
    fast = ours(clip(WIDE))
    checked(fast, "A fox.")
    assert {kernel.fn.__name__ for kernel in built} == {"_residual_norm", "_text_linear", "_bias_rope", "_flat_swiglu"}
    built.clear()
    checked(fast, "A hen.")
    assert not built


def test_an_edit():
    stock = clip(WIDE)
    fast = ours(stock)
    for seed in range(3):
        (values, positive), (_, negative) = (edit(fast, text, picture(seed, 512, 512)) for text in (PROMPT, ""))
        assert (positive["blocks"], positive["reason"], negative["remembered"]) == (4, None, 1)
    assert positive["replays"] == 4
    assert error(values, edit(stock, PROMPT, picture(2, 512, 512))[0]) < LIMIT


def test_a_large_picture_and_a_very_long_prompt():
    stock = clip(WIDE)
    fast, case = ours(stock), ("fox " * 1500, [picture(0, 1024, 1024)])
    short = [checked(fast)[0] for _ in range(2)]
    assert error(checked(fast, *case, blocks=4)[0], encode(stock, *case)[0]) < LIMIT
    assert all(torch.equal(checked(fast)[0], values) for values in short)  # the buffers have moved meanwhile


@pytest.mark.parametrize("partly", [False, True])
def test_streaming_gives_the_bits_of_resident_weights(partly):
    stock = clip(WIDE)
    fast = ours(stock)
    expected, _ = checked(fast, PROMPT, [PICTURE], blocks=4)
    share = 0.2
    if DYNAMIC:  # the table of tokens is most of this encoder, and takes no room
        pages, address, _ = max((layer.mlp.up_proj._v for layer in network(stock).model.layers), key=lambda v: v[1])
        share = (address - pages.base_addr) / pages.offset
    comfy.model_management.unload_all_models()
    with room_for(share * partly):
        for _ in range(3):
            encoding._pictures.clear()
            values, report = checked(fast, PROMPT, [PICTURE], blocks=4)
            assert report["streamed"]
            assert torch.equal(values, expected)


@pytest.mark.parametrize("fp8", [True, False])
def test_a_lora_is_loaded_as_stock_loads_it(fp8):
    """Stock's first encoding has the LoRA before it is rounded into the weights, so its second is the yardstick."""
    stock, case = with_lora(clip(WIDE, fp8)), (PROMPT, [PICTURE])
    expected = [encode(stock, *case)[0] for _ in range(2)][-1]
    comfy.model_management.unload_all_models()
    fast = ours(stock)
    first, _ = checked(fast, *case, blocks=4)
    encoding._pictures.clear()
    second, report = checked(fast, *case, blocks=4)
    assert report["replays"] == 4
    assert torch.equal(first, second)
    assert error(first, expected) < LIMIT
    assert torch.equal(encode(stock, *case)[0], expected)


def test_a_lora_on_streamed_weights():
    stock, case = with_lora(clip(WIDE)), (PROMPT, [PICTURE])
    with room_for(0.0):
        values, report = checked(ours(stock), *case, blocks=4)
        assert report["streamed"] == 4
        assert error(values, encode(stock, *case)[0]) < LIMIT


@pytest.mark.skipif(not DYNAMIC, reason="needs dynamic VRAM")
def test_a_clone_is_spared_comfyuis_pass_over_its_layers(monkeypatch):
    stock = clip()
    exact = ours(stock, "exact").clone()
    for _ in range(2):
        encode(exact)
    with monkeypatch.context() as spared:
        spared.setattr(type(exact.patcher), "_load_list", lambda *_, **__: pytest.fail("the pass ran"))
        values, _ = encode(exact)
    assert torch.equal(values, encode(stock)[0])
