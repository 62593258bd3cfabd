"""LoRAs from the stock nodes, in every place where ComfyUI can put one."""

from functools import partial

import comfy.lora
import pytest
import torch
from comparing import CLOSE_IN_8_BITS, MODES, assert_differs, assert_matches, follow_stock, narrow
from kernel_cases import error
from sampling import assert_fast_path, moded, sample, text
from stock_nodes import WIDTH, lora_file, node, saved, with_lora

from qwen_fast.model_patch.host import memory
from qwen_fast.model_patch.status import last_status
from qwen_fast.tools.seeded import ATTENTION, MLP, MODULATION, STYLES, TEXT_QKV
from qwen_fast.tools.seeded.weights import normal

EVERYWHERE = ATTENTION + MLP + MODULATION
BYPASS = "LoraLoaderBypassModelOnly"


@pytest.fixture(scope="module")
def plain():
    return sample(narrow())


@pytest.fixture
def stock():
    """Both modes have run on it, so whatever they keep from a run is there to go stale."""
    patcher = narrow()
    for mode in MODES:
        sample(moded(patcher, mode))
    return patcher


@pytest.mark.parametrize("style", STYLES)
def test_each_format(stock, plain, style):
    follow_stock(with_lora(stock, lora_file(style=style, targets=EVERYWHERE)), unlike=plain)


@pytest.mark.parametrize("targets", [TEXT_QKV, MODULATION], ids=["text qkv", "modulation"])
def test_on_the_layers_that_we_fuse_or_table(stock, plain, targets):
    follow_stock(with_lora(stock, lora_file(size=1.0, targets=targets)), unlike=plain)


def test_stacked_and_at_negative_strength(stock):
    first = with_lora(stock)
    follow_stock(with_lora(first, lora_file(style="peft", seed=1, targets=EVERYWHERE), -0.8), unlike=sample(first))


DIFFERENCES = {
    "norms": {f"attn.{name}.diff": 128 for name in ("norm_q", "norm_k", "norm_added_q", "norm_added_k")},
    "biases": {f"{name}.diff_b": WIDTH for name in (*TEXT_QKV, "attn.to_out.0")},
    "modulation biases": {f"{name}.diff_b": 6 * WIDTH for name in MODULATION},
}


@pytest.mark.parametrize("kind", DIFFERENCES)
def test_plain_differences(stock, plain, kind):
    keys = {f"diffusion_model.transformer_blocks.1.{key}": size for key, size in DIFFERENCES[kind].items()}
    file = saved("loras", kind, {key: 0.7 * normal(key, (size,), 0) for key, size in keys.items()})
    follow_stock(with_lora(stock, file), unlike=plain)


@pytest.mark.parametrize("loader", ["LoraLoaderModelOnly", BYPASS])
@pytest.mark.parametrize("mode", MODES)
def test_swapping_loras_before_and_after_speed_mode_equals_a_fresh_model(mode, loader):
    a, b = (lora_file(seed=seed, targets=EVERYWHERE) for seed in (1, 2))
    queue = [None, (a, 1.0), (b, 1.0), (a, 0.5), None]

    def tuned(patcher, lora):
        return with_lora(patcher, *lora, loader) if lora else patcher

    fresh = {lora: sample(moded(tuned(narrow(), lora), mode)) for lora in queue[:-1]}
    for lora in queue[1:-1]:
        assert_matches(mode, fresh[lora], sample(tuned(narrow(), lora)))
        assert_differs(fresh[lora], fresh[None])
    shared = narrow()
    before = [moded(tuned(shared, lora), mode) for lora in queue]
    after = [tuned(before[0], lora) for lora in queue]
    for patcher, lora in zip(before + after, queue * 2, strict=True):
        assert torch.equal(sample(patcher), fresh[lora]), lora
        assert_fast_path(patcher, graphs=loader != BYPASS)


@pytest.mark.gpu
@pytest.mark.parametrize("loader", ["LoraLoaderModelOnly", BYPASS])
def test_8bit_follows_each_lora(loader):
    stock = narrow(3)
    first = sample(moded(stock, "8bit"))
    for seed in (1, 2):
        tuned = with_lora(stock, lora_file(3, seed=seed, targets=EVERYWHERE), loader=loader)
        result, expected = sample(moded(tuned, "8bit")), sample(tuned)
        assert_matches("8bit", result, expected, min(CLOSE_IN_8_BITS, error(first, expected) / 2))
    assert torch.equal(sample(moded(stock, "8bit")), first)


def hooked(keyframes=()):
    hooks = node("CreateHookLoraModelOnly", lora_name=lora_file(targets=EVERYWHERE), strength_model=1.0)
    schedule = None
    for strength, start in keyframes:
        schedule = node("CreateHookKeyframe", strength_mult=strength, start_percent=start, prev_hook_kf=schedule)
    hooks = node("SetHookKeyframes", hooks=hooks, hook_kf=schedule)
    return node("ConditioningSetProperties", cond_NEW=text(), strength=1.0, set_cond_area="default", hooks=hooks)


def test_a_hook_lora_on_one_condition_and_then_none(stock, plain):
    follow_stock(stock, partial(sample, positive=hooked(), cfg=1.5), unlike=sample(stock, cfg=1.5), graphs=False)
    assert torch.equal(follow_stock(stock), plain)


def test_a_hook_lora_with_keyframes(stock):
    run = partial(sample, steps=4, cfg=1.0)
    scheduled = partial(run, positive=hooked([(1.0, 0.0), (0.0, 0.2), (-1.0, 0.6)]))
    follow_stock(stock, scheduled, unlike=run(stock, hooked()), graphs=False)


def test_a_weight_wrapper_that_changes_at_every_step(plain):
    stock, factor = narrow(), [1.0]

    def note_sigma(apply_model, call):
        factor[0] = 3 * float(call["timestep"][0])
        return apply_model(call["input"], call["timestep"], **call["c"])

    stock.force_cast_weights = True
    stock.set_model_unet_function_wrapper(note_sigma)
    for name in ("img_mod.1", "attn.add_v_proj", "img_mlp.net.2"):
        stock.add_weight_wrapper(f"diffusion_model.transformer_blocks.1.{name}.weight", lambda w: w * factor[0])
    follow_stock(stock, unlike=plain, graphs=False)


@pytest.mark.parametrize("mode", [*MODES, "8bit"])
def test_a_new_seed_repeats_no_load_conversion_or_capture(monkeypatch, mode):
    monkeypatch.setattr(memory, "vram_budget", lambda device: 2**40)  # other processes may fill the card meanwhile
    ours = moded(with_lora(narrow(), lora_file(targets=EVERYWHERE)), mode)
    patched, calculate = [], comfy.lora.calculate_weight

    def counted(patches, weight, key, *args, **kwargs):
        patched.append(key)
        return calculate(patches, weight, key, *args, **kwargs)

    monkeypatch.setattr(comfy.lora, "calculate_weight", counted)
    first = sample(ours, seed=1)
    assert patched
    patched.clear()
    assert_differs(sample(ours, seed=2), first)
    assert patched == []
    assert last_status(ours)["graphs"]["captures"] == 0
    assert_fast_path(ours)


@pytest.mark.gpu
def test_a_lora_on_every_block_compiles_nothing(monkeypatch):
    from triton.runtime.jit import JITFunction

    stock = narrow(4)
    sample(moded(stock))
    compiled, compile_kernel = [], JITFunction._do_compile

    def counted(kernel, *args, **kwargs):
        compiled.append(kernel)
        return compile_kernel(kernel, *args, **kwargs)

    monkeypatch.setattr(JITFunction, "_do_compile", counted)
    ours = moded(with_lora(stock, lora_file(4, rank=64, targets=EVERYWHERE)))
    sample(ours)
    assert_fast_path(ours)
    assert compiled == []
