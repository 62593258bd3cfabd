"""A ComfyUI other than the one we know: stock runs, and the status, the log and `strict` say why."""

import logging
import uuid

import comfy.ldm.qwen_image.model as source
import comfy.lora
import pytest
import torch
from comparing import MODES, assert_stock_ran, leave_to_stock, narrow
from host_changes import as_comfyuis_own
from sampling import assert_fast_path, moded, sample, text

Block = source.QwenImageTransformerBlock


@pytest.fixture(scope="module")
def plain():
    return sample(narrow())


def test_an_unknown_argument(monkeypatch, plain):
    forward = Block.forward

    def newer(self, reference_gain, **kwargs):
        text, image = forward(self, **kwargs)
        return text, image.roll(reference_gain, 1)

    monkeypatch.setattr(Block, "forward", as_comfyuis_own(newer))
    stock = narrow()
    for block in stock.model.diffusion_model.transformer_blocks:
        block.register_forward_pre_hook(lambda _, args, call: (args, call | {"reference_gain": 1}), with_kwargs=True)
    leave_to_stock(stock, "unknown argument, reference_gain", unlike=plain)


def test_changed_arithmetic_is_caught_on_first_use(monkeypatch, plain):
    apply_gate = Block._apply_gate
    monkeypatch.setattr(Block, "_apply_gate", as_comfyuis_own(lambda self, x, *args: apply_gate(self, x / 2, *args)))
    leave_to_stock(narrow(), "first-use check", unlike=plain)


def test_a_change_to_masks_alone_is_caught_when_the_first_mask_comes(monkeypatch):
    forward = source.Attention.forward

    def newer(self, encoder_hidden_states_mask, **kwargs):
        mask = None if encoder_hidden_states_mask is None else encoder_hidden_states_mask.flip(-1)
        return forward(self, encoder_hidden_states_mask=mask, **kwargs)

    monkeypatch.setattr(source.Attention, "forward", as_comfyuis_own(newer))
    stock, masked = narrow(), [text(tokens, masked=4) for tokens in (9, 6)]
    for mode in MODES:
        ours = moded(stock, mode)
        sample(ours)
        assert_fast_path(ours)
        assert torch.equal(sample(ours, *masked), sample(stock, *masked))
        assert_stock_ran(ours, "first-use check")


def test_a_removed_function(monkeypatch):
    monkeypatch.delattr(comfy.lora, "calculate_weight")
    leave_to_stock(narrow(), "comfy.lora.calculate_weight")


@pytest.mark.parametrize("name", ["apply_rope1", "optimized_attention_masked"])
def test_a_name_that_the_models_module_no_longer_imports(monkeypatch, name):
    monkeypatch.setattr(source.Attention, "forward", as_comfyuis_own(source.Attention.forward, dict(vars(source))))
    monkeypatch.delattr(source, name)
    leave_to_stock(narrow(), name)


def test_a_renamed_layer(monkeypatch):
    stock = narrow()
    for block in stock.model.diffusion_model.transformer_blocks:
        block.attn.add_module("text_out", block.attn._modules.pop("to_add_out"))
    forward = as_comfyuis_own(source.Attention.forward)
    names = tuple("text_out" if name == "to_add_out" else name for name in forward.__code__.co_names)
    forward.__code__ = forward.__code__.replace(co_names=names)
    monkeypatch.setattr(source.Attention, "forward", forward)
    leave_to_stock(stock, "to_add_out")


def with_unknown_hook(patcher):
    """A name that no other test has had logged."""
    name, patched = f"hook_{uuid.uuid4().hex}", patcher.clone()
    patched.set_model_patch(torch.neg, name)
    return patched, name


def test_a_fallback_is_logged_once(caplog):
    ours, name = with_unknown_hook(moded(narrow()))
    with caplog.at_level(logging.WARNING):
        for seed in (1, 2):
            sample(ours, seed=seed)
    assert sum(name in message for message in caplog.messages) == 1


def test_strict_stops_every_run_that_would_fall_back(plain):
    stock = narrow()
    ours, name = with_unknown_hook(moded(stock, "exact", native_kernels=False, cuda_graphs=False, strict=True))
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"{name}.*strict"):
            sample(ours)
    assert torch.equal(sample(moded(stock, "exact", native_kernels=False, cuda_graphs=False, strict=True)), plain)


def test_strict_stops_a_failed_first_use_check(monkeypatch):
    apply_gate = Block._apply_gate
    monkeypatch.setattr(Block, "_apply_gate", as_comfyuis_own(lambda self, x, *args: apply_gate(self, -x, *args)))
    with pytest.raises(RuntimeError, match=r"first-use check.*strict"):
        sample(moded(narrow(), native_kernels=False, cuda_graphs=False, strict=True))
