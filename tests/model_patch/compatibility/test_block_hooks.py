"""ComfyUI's own hooks into the block loop and the attention."""

from functools import partial

import pytest
import torch
from comparing import MODES, assert_differs, assert_matches, follow_stock, leave_to_stock, narrow
from sampling import assert_fast_path, moded, sample
from stock_nodes import node

from qwen_fast.model_patch.status import last_status

BLOCKS = 3
run = partial(sample, steps=4)  # eager, captured, and replayed twice


@pytest.fixture(scope="module")
def warm():
    """It has passed the first-use checks without hooks, which must not vouch for a run with them."""
    patcher = narrow(BLOCKS)
    follow_stock(patcher)
    return patcher


@pytest.fixture(scope="module")
def plain(warm):
    return run(warm)


def subtracts_the_input(args, extra):
    out = extra["original_block"](args)
    return {name: args[name] + 2 * (out[name] - args[name]) for name in ("img", "txt")}


def calls_the_block_twice(args, extra):
    first = extra["original_block"](args)
    second = extra["original_block"](args | {"txt": -args["txt"]})
    return {"img": 2 * first["img"] - second["img"], "txt": first["txt"]}


def skips_the_block(args, extra):
    return args


def changes_vec(args, extra):
    return extra["original_block"](args | {"vec": -args["vec"]})


def changes_vec_in_place(args, extra):
    args["vec"].neg_()
    return extra["original_block"](args)


def changes_positions(args, extra):
    return extra["original_block"](args | {"pe": args["pe"].flip(2)})


def drops_text_rows(args, extra):
    out = extra["original_block"](args | {"txt": args["txt"][:, 4:], "pe": args["pe"][:, :, 4:]})
    return {"img": out["img"], "txt": args["txt"]}


REPLACEMENTS = (
    subtracts_the_input,
    calls_the_block_twice,
    skips_the_block,
    changes_vec,
    changes_vec_in_place,
    changes_positions,
    drops_text_rows,
)


@pytest.mark.parametrize("replacement", REPLACEMENTS)
def test_a_block_replacement(warm, plain, replacement):
    patched = warm.clone()
    patched.set_model_patch_replace(replacement, "dit", "double_block", 1)
    follow_stock(patched, run, unlike=plain)


@pytest.mark.parametrize("hook", ["replacement", "patch", "post_input"])
def test_a_hook_that_keeps_a_tensor_until_the_next_call(warm, plain, hook):
    kept = []

    def mix(args):
        kept.append(args["img"])
        return args | {"img": (args["img"] + kept[max(len(kept) - 2, 0)]) / 2}

    def run_afresh(patcher):
        kept.clear()
        return run(patcher)

    patched = warm.clone()
    if hook == "replacement":
        patched.set_model_patch_replace(
            lambda args, extra: extra["original_block"](mix(args)), "dit", "double_block", 1
        )
    else:
        patched.set_model_patch(mix, "double_block" if hook == "patch" else hook)
    follow_stock(patched, run_afresh, unlike=plain)


def test_a_patch_that_writes_into_both_streams(warm, plain):
    def scale(args):
        args["img"][:, ::2] *= 0.7
        args["txt"].neg_()
        return args

    patched = warm.clone()
    patched.set_model_double_block_patch(scale)
    follow_stock(patched, run, unlike=plain)


def test_skip_layer_guidance(warm, plain):
    span = {"start_percent": 0.0, "end_percent": 1.0}
    follow_stock(node("SkipLayerGuidanceDiT", model=warm, scale=1.0, double_layers="1", **span), run, unlike=plain)


@pytest.mark.parametrize("mode", MODES)
def test_an_attention_override_wins_at_every_call(warm, plain, mode):
    seen = []

    def override(attend, q, k, v, *args, **kwargs):
        seen.append((kwargs["transformer_options"]["block_index"], v))
        return attend(q, k, -v, *args, **kwargs)

    patched = warm.clone()
    patched.model_options["transformer_options"]["optimized_attention_override"] = override
    expected = follow_stock(patched, run, unlike=plain)
    stock_calls, ours = seen[: 8 * BLOCKS], moded(patched, mode)
    seen.clear()
    assert_matches(mode, run(ours), expected)
    assert_fast_path(ours)
    for (index, v), (stock_index, stock_v) in zip(seen, stock_calls, strict=True):
        assert index == stock_index
        assert_matches(mode, v, stock_v, tolerance=0.1)


LATE_HOOKS = {
    "attention override": lambda options: options.update(
        optimized_attention_override=lambda attend, q, k, v, *args, **kwargs: attend(q, k, -v, *args, **kwargs)
    ),
    "attn1_patch": lambda options: options.update(
        patches=options["patches"] | {"attn1_patch": [lambda q, k, v, **_: {"v": -v}]}
    ),
}


@pytest.mark.parametrize("hook", LATE_HOOKS)
def test_a_hook_that_a_block_patch_installs_for_the_later_blocks(warm, plain, hook):
    def install(args):
        LATE_HOOKS[hook](args["transformer_options"])
        return args

    patched = warm.clone()
    patched.set_model_double_block_patch(install)
    expected = run(patched)
    assert_differs(expected, plain)
    for mode in MODES:
        assert_matches(mode, run(moded(patched, mode)), expected)
        assert last_status(patched)["blocks"]["pack"] > 0


def test_attn1_patch_runs_stock_and_is_named(warm):
    patched = warm.clone()
    patched.set_model_attn1_patch(lambda q, k, v, **_: {"v": -v})
    leave_to_stock(patched, "attn1_patch", unlike=sample(warm))


def test_an_unknown_hook_runs_stock_and_is_named(warm):
    patched, replaced = warm.clone(), warm.clone()
    patched.set_model_patch(torch.neg, "mlp_patch")
    leave_to_stock(patched, "mlp_patch")
    replaced.set_model_patch_replace(torch.neg, "attn3", "double_block", 0)
    leave_to_stock(replaced, "attn3")


def test_a_hook_for_some_steps_leaves_only_those_to_stock(warm, plain):
    def early_only(apply_model, call):
        options = dict(call["c"]["transformer_options"])
        if call["timestep"][0] == options["sample_sigmas"][1]:
            options["patches"] = {"attn1_patch": [lambda q, k, v, **_: {"v": -v}]}
        return apply_model(call["input"], call["timestep"], **call["c"] | {"transformer_options": options})

    patched = warm.clone()
    patched.set_model_unet_function_wrapper(early_only)
    expected = run(patched)
    assert not torch.equal(expected, plain)
    for mode in MODES:
        assert_matches(mode, run(moded(patched, mode)), expected)
        assert last_status(patched)["blocks"] == {"pack": 6 * BLOCKS, "stock": 2 * BLOCKS}
