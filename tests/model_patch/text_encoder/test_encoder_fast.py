"""Precision fast against stock, on narrow layers, and what it leaves to stock."""

import comfy.model_management
import comfy.sd
import pytest
import torch
from comfy.text_encoders import llama
from encoders import NARROW, clip, encode, network, ours, picture, weights, with_lora
from kernel_cases import error

from qwen_fast.kernels import probes
from qwen_fast.kernels.backend import Refusal
from qwen_fast.model_patch.runtime.state import find_state
from qwen_fast.model_patch.text_encoder import attention, block, encoding, tower
from qwen_fast.tools.seeded.text_encoder import load_text_encoder

pytestmark = pytest.mark.usefixtures("fast_path")
LIMIT = 0.01  # a weight and an input are each rounded to 2**-9, in each of a few products


def assert_close(fast, stock, *case, blocks=2):
    values, report = encode(fast, *case)
    assert (report["blocks"], report["reason"]) == (blocks, None)
    assert 0 < error(values, encode(stock, *case)[0]) < LIMIT
    return values, report


@pytest.mark.kernels
def test_with_native_kernels():
    stock = clip()
    assert_close(ours(stock), stock, "<|im_start|>user\n<|image_pad|>a", [picture(0, 28, 140)], blocks=4)


@pytest.mark.parametrize("fp8", [True, False])
def test_prompts_of_all_kinds(fp8, monkeypatch):
    monkeypatch.setattr(block, "MAX_GRAPHED_ROWS", 512)
    stock = clip(fp8=fp8)
    fast = ours(stock)
    for text in ("", "a fox <|endoftext|> and what is masked", "fox " * 600):
        assert_close(fast, stock, text)
    assert_close(fast, stock, "a", [picture(0), picture(1, 168, 56), picture(2, 56, 56)], blocks=8)
    assert_close(fast, stock, "b", [picture(1, 168, 56)])


def test_an_earlier_layer_can_be_chosen():
    stock = clip()
    stock.clip_layer(-2)
    assert_close(ours(stock), stock)


def test_new_prompts_and_pictures_replay_graphs_with_the_same_bits():
    stock = clip()
    fast, cases = ours(stock), [(f"fox {'and ' * seed}", [picture(seed)]) for seed in range(3)]
    results = [assert_close(fast, stock, *case, blocks=4) for case in cases]
    assert [report["replays"] for _, report in results][::2] == [0, 4]
    encoding._pictures.clear()
    values, report = encode(fast, *cases[0])
    assert report["replays"] == 4
    assert torch.equal(values, results[0][0])
    comfy.model_management.unload_all_models()
    state = find_state(fast.cond_stage_model)
    assert (len(state.graphs), state.arena.size) == (0, 0)


def test_a_large_arena_is_freed(monkeypatch):
    monkeypatch.setattr(encoding, "LARGEST_KEPT_ARENA", 0)
    fast = ours(clip())
    assert encode(fast)[1]["blocks"] == 2
    assert find_state(fast.cond_stage_model).arena.size == 0


def test_exact_never_gets_a_picture_that_fast_saw():
    stock = clip()
    encode(ours(stock), "a", [picture()])
    assert torch.equal(encode(ours(stock, "exact"), "a", [picture()])[0], encode(stock, "a", [picture()])[0])


def test_loras_before_and_after():
    stock = clip()
    fast = ours(stock)
    plain = [encode(fast, "a", [picture()])[0] for _ in range(2)][-1]
    before, _ = assert_close(ours(patched := with_lora(stock)), patched, "a", [picture()], blocks=4)
    after, report = encode(with_lora(fast), "a", [picture()])
    assert report["blocks"] == 4
    assert torch.equal(before, after)
    assert error(after, plain) > 10 * LIMIT
    assert torch.equal(encode(fast, "a", [picture()])[0], plain)


def test_a_large_bias_of_keys_costs_no_precision():
    stock = clip()
    attention_layer = network(stock).model.layers[0].self_attn
    for layer, size in ((attention_layer.q_proj, 30), (attention_layer.k_proj, 170)):
        layer.bias = torch.nn.Parameter(layer.bias + size * (torch.arange(len(layer.bias)) % 64 == 63), False)
    assert_close(ours(stock), stock)


def assert_falls_back(fast, stock, reason, *case):
    values, report = encode(fast, *case)
    assert report["blocks"] == 0
    assert reason in report["reason"]
    assert torch.equal(values, encode(stock, *case)[0])
    return report


def test_the_check_does_not_rely_on_stock_leaving_its_input_alone(monkeypatch):
    """From ComfyUI 0.33 on, the decoder's block writes into it. A second format makes a later block be checked too."""
    mixed = {name: values for name, values in weights().items() if ".layers.1." not in name}
    mixed |= {name: values for name, values in weights(NARROW, False).items() if ".layers.1." in name}
    stock, stock_block = load_text_encoder(mixed, NARROW), tower._stock_block

    def in_place(module, x, args, kwargs):
        with monkeypatch.context() as patched:
            patched.setattr(
                type(module), "forward", lambda *args, **kwargs: (kwargs["x"].copy_(own(*args, **kwargs)[0]), None)
            )
            return stock_block(module, x, args, kwargs)

    own = llama.TransformerBlock.forward
    monkeypatch.setattr(tower, "_stock_block", in_place)
    assert_close(ours(stock), stock)
    assert len(find_state(stock.cond_stage_model).verdicts) == 2


def test_without_kernels_stock_runs_and_pictures_are_remembered(monkeypatch):
    monkeypatch.setattr(probes, "native_refusal", lambda device, dtype: Refusal("no Triton", "Install it."))
    stock = clip()
    reports = [assert_falls_back(ours(stock), stock, "no Triton", "a", [picture()]) for _ in range(2)]
    assert [(report["remembered"], report["fix"]) for report in reports] == [(0, "Install it."), (1, "Install it.")]


def test_other_weights_keep_their_layers():
    stock = clip(fp8=False, dtype=torch.float32)
    assert_falls_back(ours(stock), stock, "not bf16, fp8 or int8", "a", [picture()])


def test_another_encoder_keeps_its_layers_and_remembers_pictures():
    stock = clip()
    network(stock).__class__ = type("Qwen3VL", (llama.Qwen25_7BVLI,), {"__module__": "comfy.text_encoders.llama"})
    reports = [assert_falls_back(ours(stock), stock, "only Qwen2.5-VL", "a", [picture()]) for _ in range(2)]
    assert [report["remembered"] for report in reports] == [0, 1]


def test_other_packs_changes_are_never_run_past(monkeypatch):
    stock = clip()
    fast, bypass = ours(stock), comfy.sd.load_bypass_lora_for_models
    assert encode(fast)[1]["blocks"] == 2
    assert_falls_back(with_lora(fast, load=bypass), with_lora(stock, load=bypass), "replaced or hooked")
    with network(stock).model.layers[1].mlp.register_forward_hook(lambda module, args, result: 2 * result):
        assert "text encoder" in assert_falls_back(fast, stock, "hooked mlp")["fix"]
    monkeypatch.setattr(llama, "apply_rope", lambda q, k, freqs_cis: (q, k))
    assert_falls_back(fast, stock, "apply_rope")


def test_the_first_use_check_catches_a_wrong_mask_and_spares_the_other_tower(monkeypatch):
    monkeypatch.setattr(attention.Masked, "__init__", lambda self, *_: setattr(self, "_mask", None))
    stock = clip()
    fast = ours(stock)
    assert_falls_back(fast, stock, "first-use check")
    values, report = encode(fast, "a", [picture()])
    assert "first-use check" in report["reason"]
    assert 0 < error(values, encode(stock, "a", [picture()])[0]) < LIMIT


@pytest.mark.parametrize(("module", "name"), [(encoding, "state_for"), (block, "copy_norm")])
def test_a_failure_of_ours_is_a_fallback_and_passes(monkeypatch, module, name):
    stock = clip()
    fast = ours(stock)
    encode(fast)
    with monkeypatch.context() as broken:
        broken.setattr(module, name, lambda *_: 1 / 0)
        assert_falls_back(fast, stock, "ZeroDivisionError")
    assert_close(fast, stock)


def test_out_of_memory_lets_stock_try(monkeypatch):
    def no_room(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(block, "copy_norm", no_room)
    stock = clip()
    assert_falls_back(ours(stock), stock, "out of memory")


def test_a_bad_picture_gets_stocks_error_and_a_cancel_stops():
    stock = clip()
    fast = ours(stock)
    with pytest.raises(ValueError, match="not enough values"):
        encode(fast, "a", [picture()[0]])
    assert_close(fast, stock)
    comfy.model_management.interrupt_current_processing(True)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        encode(fast)


def test_text_generation_runs_stock(monkeypatch):
    monkeypatch.setattr(llama.Qwen25_7BVLI_Config, "stop_tokens", [], raising=False)  # ComfyUI 0.30 gives it none
    stock = clip()
    tokens = stock.tokenize("a", images=[picture()])
    fast = ours(stock)
    assert encode(fast)[1]["blocks"] == 2
    monkeypatch.delattr(block, "forward")
    assert fast.generate(tokens, False, 2) == stock.generate(tokens, False, 2)
