"""A slice of this folder on our own arithmetic. Without a card, the other files' mode fast rounds as stock does."""

from functools import partial

import pytest
from comparing import assert_differs, assert_matches
from kernel_cases import error
from sampling import BRIEF, HEADS, assert_fast_path, moded, model, sample, states, text
from stock_nodes import lora_file, node, saved, with_lora

from qwen_fast.tools.seeded import MODULATION, TEXT_QKV, Recipe, seeded_lora
from qwen_fast.tools.seeded.weights import normal

pytestmark = pytest.mark.kernels
TARGETS = (*TEXT_QKV, *MODULATION, "attn.to_v")  # one of each way to add a LoRA
run = partial(sample, **BRIEF | {"steps": 1})


def follow_stock(patcher, unlike, run=run):
    """Returns the states of the features."""
    expected, ours = run(patcher), moded(patcher)
    assert_differs(expected, unlike)
    assert_matches("fast", run(ours), expected)
    assert_fast_path(ours, graphs=False)
    return states(ours)


@pytest.fixture(scope="module")
def stock():
    """On an 8-bit file plain LoRAs stay beside the weights. What one test leaves is there to go stale in the next."""
    return model(1, format="fp8")


@pytest.fixture(scope="module")
def plain(stock):
    return run(stock)


def test_a_lora_stays_beside_the_weights(stock, plain):
    features = follow_stock(with_lora(stock, lora_file(1, size=1.0, targets=TARGETS)), plain)
    assert features["lora"] == features["modulation"] == "active"


def test_a_dora_is_not_taken_for_a_plain_lora(stock):
    lora = seeded_lora(1, HEADS, size=1.0, targets=TARGETS)
    layers = {f"lora_unet_{x.name.replace('.', '_')}": x for x in Recipe(1, HEADS).layers() if x.kind in TARGETS}
    scales = {f"{key}.dora_scale": 1 + 0.5 * normal(key, (layer.outputs, 1), 0) for key, layer in layers.items()}
    dora = with_lora(stock, saved("loras", "one_block_dora", lora | scales))
    without_scales, expected = run(with_lora(stock, saved("loras", "one_block_lora", lora))), run(dora)
    assert_differs(expected, without_scales)
    ours = moded(dora)
    assert error(run(ours), expected) < error(without_scales, expected) / 4
    assert_fast_path(ours, graphs=False)
    assert states(ours).get("lora") != "active"


def test_a_bypass_lora_is_called(stock, plain):
    bypassed = with_lora(stock, lora_file(1, size=1.0, targets=TARGETS), loader="LoraLoaderBypassModelOnly")
    assert follow_stock(bypassed, plain)["text_qkv"] == "fallback"


def test_a_hook_lora_reaches_the_modulation():
    hooks = node("CreateHookLoraModelOnly", lora_name=lora_file(1, size=1.0, targets=MODULATION), strength_model=1.0)
    hooked = node("ConditioningSetProperties", cond_NEW=text(), strength=1.0, set_cond_area="default", hooks=hooks)
    follow_stock(model(1), run(model(1)), partial(run, positive=hooked))


def test_a_replacement_that_changes_the_timestep_and_keeps_its_input(stock, plain):
    def replacement(args, extra):
        out = extra["original_block"](args | {"vec": -args["vec"]})
        return {name: args[name] + 2 * (out[name] - args[name]) for name in ("img", "txt")}

    patched = stock.clone()
    patched.set_model_patch_replace(replacement, "dit", "double_block", 0)
    follow_stock(patched, plain)


def test_a_masked_edit_under_an_attention_override(stock):
    edit = partial(run, positive=text(masked=3, references=[(32, 32)], method="index_timestep_zero"))
    patched = stock.clone()
    patched.model_options["transformer_options"]["optimized_attention_override"] = lambda f, *a, **k: -3 * f(*a, **k)
    follow_stock(patched, edit(stock), edit)
