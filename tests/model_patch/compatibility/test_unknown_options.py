"""A later ComfyUI whose block reads an option that we do not know."""

import types
from functools import partial

import comfy.ldm.qwen_image.model as source
import nodes
import pytest
import sampling21
import torch
from comparing import MODES, assert_differs, assert_matches, assert_stock_ran, narrow
from host_changes import as_comfyuis_own
from models21 import seeded_conditioning21, seeded_latent21
from models21 import source as source21
from sampling import assert_fast_path, moded, sample
from stock_nodes import node

from qwen_fast.model_patch.runtime import check
from qwen_fast.model_patch.status import last_status

BUILD = {"20B": narrow, "2.1": partial(sampling21.model, 2)}
RUN = {"20B": sample, "2.1": sampling21.sample}
everywhere = pytest.mark.parametrize(("family", "mode"), [(family, mode) for family in BUILD for mode in MODES])


def blocks_scale_by(monkeypatch, gain):
    forward, forward21 = source.QwenImageTransformerBlock.forward, source21.QwenImage21TransformerBlock.forward

    def newer(self, **kwargs):
        text, image = forward(self, **kwargs)
        return text, image + (gain(kwargs["transformer_options"]) - 1) * (image - kwargs["hidden_states"])

    def newer21(self, x, mod, pe, attend, prefix_len, transformer_options):
        given, out = x.clone(), forward21(self, x, mod, pe, attend, prefix_len, transformer_options)
        return out + (gain(transformer_options) - 1) * (out - given)

    monkeypatch.setattr(source.QwenImageTransformerBlock, "forward", as_comfyuis_own(newer))
    monkeypatch.setattr(source21.QwenImage21TransformerBlock, "forward", as_comfyuis_own(newer21, vars(source21)))


def with_options(patcher, **options):
    clone = patcher.clone()
    clone.model_options["transformer_options"].update(options)
    return clone


def assert_follows(family, mode, stock, change):
    """After a prompt without the change, whose verdict must not stand for it."""
    run, ours = RUN[family], moded(stock, mode)
    plain = run(ours)
    assert last_status(ours)["blocks"]["stock"] == 0
    expected, changed = run(change(stock)), change(ours)
    assert_differs(expected, plain)
    assert_matches(mode, run(changed), expected)
    return changed


@everywhere
@pytest.mark.parametrize("before", [{}, {"gain": 1.0}], ids=["new key", "new value"])
def test_an_option_that_is_set_for_the_second_prompt(monkeypatch, family, mode, before):
    blocks_scale_by(monkeypatch, lambda options: {**options}.get("gain", 1.0))
    ours = assert_follows(family, mode, with_options(BUILD[family](), **before), partial(with_options, gain=3.0))
    assert_stock_ran(ours, "first-use check")


@everywhere
def test_an_option_that_acts_from_the_second_step_on(monkeypatch, family, mode):
    blocks_scale_by(monkeypatch, lambda o: o["gain"] if "gain" in o and o["sigmas"][0] < o["sample_sigmas"][0] else 1)
    stock = sampling21.with_cache(BUILD[family](), device="off")  # or stock's prefix would be that of its first step
    ours = assert_follows(family, mode, stock, partial(with_options, gain=3.0))
    assert last_status(ours)["blocks"]["pack"] > 0


@everywhere
def test_an_object_that_the_block_reads_runs_stock(monkeypatch, family, mode):
    blocks_scale_by(monkeypatch, lambda options: options["holder"].gain if "holder" in options else 1)
    holder, run = types.SimpleNamespace(gain=1), RUN[family]
    stock = with_options(BUILD[family](), holder=holder)
    ours = moded(stock, mode)
    run(ours)
    holder.gain = 3
    assert_matches(mode, run(ours), run(stock))
    assert_stock_ran(ours, "reads the option holder")


@everywhere
def test_an_option_that_a_hook_sets_for_one_block(monkeypatch, family, mode):
    def for_this_block(arguments, extra):
        arguments["transformer_options"]["gain"] = 4.0
        return extra["original_block"](arguments)

    def hooked(patcher):
        clone = patcher.clone()
        clone.set_model_patch_replace(for_this_block, "dit", "double_block" if family == "20B" else "single_block", 1)
        return clone

    blocks_scale_by(monkeypatch, lambda options: options.get("gain", 1.0))
    assert_follows(family, mode, BUILD[family](), hooked)


@everywhere
def test_comfyui_s_own_options_and_unread_objects_are_checked_once(monkeypatch, family, mode):
    checks, first_use = [], check.first_use
    monkeypatch.setattr(check, "first_use", lambda *args: checks.append(1) or first_use(*args))
    ours = moded(BUILD[family](), mode)
    span = {"start_percent": 0.0, "end_percent": 1.0}
    cached = node("EasyCacheNode", model=ours, reuse_threshold=0.0, verbose=False, **span)
    for seed, patcher in enumerate([ours, ours, cached]):
        RUN[family](with_options(patcher, state=object()), seed=seed)
        assert last_status(ours)["blocks"]["stock"] == 0
    assert len(checks) == 1


def test_the_prefix_of_2_1_is_not_kept_for_another_option(monkeypatch):
    """Our block hands the options to ComfyUI's attention, and so passes the check."""
    attend = source21.optimized_attention

    def newer(q, *args, transformer_options, **more):
        return attend(q * transformer_options.get("sharpness", 1), *args, transformer_options={}, **more)

    def run(patcher):
        prompt, latent = seeded_conditioning21(24, references=[(64, 64)]), seeded_latent21(32, 32)
        return nodes.common_ksampler(patcher, 1, 2, 1.0, "euler", "simple", prompt, prompt, latent)[0]["samples"]

    monkeypatch.setattr(source21, "optimized_attention", newer)
    ours = moded(sampling21.model())
    fresh = run(with_options(moded(sampling21.model()), sharpness=4.0))
    assert not torch.equal(run(ours), fresh)
    sharper = with_options(ours, sharpness=4.0)
    assert torch.equal(run(sharper), fresh)
    assert_fast_path(sharper, graphs=False)
