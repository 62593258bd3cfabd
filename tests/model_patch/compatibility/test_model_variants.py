"""Edit and Layered models, masks, batches, and layers that only their own code can read."""

from functools import partial

import comfy.ops
import pytest
import torch
from comparing import MODES, assert_matches, follow_stock, narrow
from kernel_cases import ON_GPU
from sampling import assert_fast_path, moded, sample, states, text
from stock_nodes import node

from qwen_fast.model_patch.status import last_status

REFERENCES = [(48, 32), (32, 56), (72, 40)]
METHODS = ("index", "index_timestep_zero", "negative_index", "offset")


@pytest.fixture(scope="module")
def stock():
    return narrow()


def editing(method=None, **options):
    positive, negative = (text(tokens, references=REFERENCES, method=method) for tokens in (9, 6))
    return partial(sample, positive=positive, negative=negative, **options)


def test_each_reference_method_in_turn_on_one_model(stock):
    plain = sample(stock)
    results = [follow_stock(stock, editing(method), unlike=plain) for method in METHODS]
    assert len({result.numpy().tobytes() for result in results}) == len(METHODS)


def test_edit_2511_puts_references_at_timestep_zero_and_2509_does_not(stock):
    result = follow_stock(narrow(default_ref_method="index_timestep_zero"), editing(batch=2))
    assert torch.equal(result, editing("index_timestep_zero", batch=2)(stock))
    assert not torch.equal(result, follow_stock(stock, editing(batch=2)))


def test_references_on_the_positive_side_alone(stock):
    positive = text(references=REFERENCES[:1], method="index_timestep_zero")
    follow_stock(stock, partial(sample, positive=positive), unlike=sample(stock))


def test_layered_with_a_reference(stock):
    run = editing(frames=3)
    follow_stock(narrow(layered=True), run, unlike=run(stock))


@pytest.mark.parametrize("mode", MODES)
def test_garbage_under_a_mask_changes_nothing(stock, mode):
    clean, garbage = text(12, masked=4), text(12, masked=4)
    garbage[0][0][:, -4:] = 1e4 * text(4, seed=7)[0][0]
    ours = moded(stock, mode)
    result = sample(ours, garbage)
    assert_fast_path(ours)
    assert torch.equal(result, sample(ours, clean))
    assert_matches(mode, result, sample(stock, garbage))
    assert not torch.equal(result, sample(ours, [[garbage[0][0], {}]]))


def test_two_conditions_with_different_masks_in_one_batch(stock):
    run = partial(sample, positive=text(9, masked=1), negative=text(9, seed=1, masked=7), batch=2)
    follow_stock(stock, run, unlike=run(stock, negative=text(9, seed=1, masked=1)))


@pytest.mark.parametrize("mode", MODES)
def test_batches_cfgs_and_sizes_alternate_on_one_model(stock, mode):
    shapes = [(1, (64, 48)), (3, (40, 72)), (2, (48, 64)), (1, (64, 48))]
    jobs = [{"batch": batch, "size": size, "cfg": cfg} for batch, size in shapes for cfg in (1.0, 4.0)]
    expected = [sample(stock, **job) for job in jobs]
    ours = moded(stock, mode)
    for job, result in zip(jobs, expected, strict=True):
        assert_matches(mode, sample(ours, **job), result)
        assert_fast_path(ours)


class PackedLinear(comfy.ops.manual_cast.Linear):
    """A subclass whose `weight` means nothing until its own code has decoded it."""

    def forward_comfy_cast_weights(self, x):
        weight, bias, token = comfy.ops.cast_bias_weight(self, x, offloadable=True)
        result = torch.nn.functional.linear(x, -weight, bias)
        comfy.ops.uncast_bias_weight(self, weight, bias, token)
        return result


def assert_own_layers_ran(patcher, unlike):
    assert not torch.equal(follow_stock(patcher, graphs=False), unlike)
    assert states(patcher)["text_qkv"] == "fallback"
    assert not ON_GPU or "only its own code reads" in last_status(patcher)["features"]["text_qkv"]["reason"]


def test_an_unknown_layer_class_is_called_and_gets_the_other_kernels(stock):
    packed = narrow()
    for layer in packed.model.diffusion_model.transformer_blocks.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.__class__ = PackedLinear
    assert_own_layers_ran(packed, unlike=sample(stock))


def test_an_unknown_layer_is_given_only_the_prompts_own_rows():
    """nvfp4 takes one scale from its whole input, so a row of scratch memory there would spoil all others."""
    stock, rows = narrow(1), set()
    block = stock.model.diffusion_model.transformer_blocks[0]
    for layer in (block.attn.add_q_proj, block.attn.to_add_out, block.txt_mlp.net[2]):
        layer.__class__ = PackedLinear
        layer.register_forward_pre_hook(lambda _, args: rows.add(args[0].shape[1]))
    ours = moded(stock)
    sample(ours, text(9), size=(32, 32), steps=1, cfg=1.0)
    assert_fast_path(ours, graphs=False)
    assert rows == {9}


def test_a_changed_compute_dtype_is_followed():
    stock = narrow()
    plain = sample(moded(stock, "exact"))
    changed = node("ModelComputeDtype", model=stock, dtype="fp32" if ON_GPU else "bf16")
    expected = sample(changed)
    assert not torch.equal(expected, plain)
    for mode in MODES:
        assert_matches(mode, sample(moded(changed, mode)), expected)
        assert last_status(changed)["blocks"] == {"pack": 12, "stock": 0}
