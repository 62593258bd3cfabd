"""What a mode's clone keeps of its MODEL, and for how long."""

import gc
import weakref

import comfy.model_patcher
import pytest
import torch
from comfy.patcher_extension import CallbacksMP
from comparing import assert_differs, narrow
from sampling import moded, sample
from stock_nodes import with_lora

from qwen_fast.model_patch.attach import for_sampling
from qwen_fast.model_patch.host import overrides
from qwen_fast.model_patch.host.cloning import instance_overrides

BRIEFLY = {"size": (32, 32), "steps": 1, "cfg": 1.0}


def block_swapped(model):
    """As UniBlockSwap does, one patcher stops baking LoRAs in, and a callback has them added at each call."""

    def add_loras(patcher, *_):
        for key in patcher.patches:
            layer = patcher.model.get_submodule(key.removesuffix(".weight"))
            layer.weight_function = [comfy.model_patcher.LowVramPatch(key, patcher.patches)]

    patcher = model.clone()
    patcher.patch_weight_to_device = lambda *args, **kwargs: None
    patcher.add_callback(CallbacksMP.ON_LOAD, add_loras)
    return patcher


def with_a_lora():
    return with_lora(narrow(disable_dynamic=True))


@pytest.mark.parametrize("attach", [for_sampling, moded, lambda model: moded(model, "off")])
def test_a_clone_that_would_lose_an_override_is_refused_with_the_order_that_works(attach):
    with pytest.raises(ValueError, match=r"patch_weight_to_device.*LoRAs, Qwen Speed Mode, that node, the sampler"):
        attach(block_swapped(narrow()))


@pytest.mark.parametrize("mode", ["off", "exact"])
def test_that_order_gives_ksamplers_result(mode):
    expected = sample(block_swapped(with_a_lora()))
    assert_differs(sample(block_swapped(with_a_lora()).clone()), expected)
    assert torch.equal(sample(for_sampling(block_swapped(moded(with_a_lora(), mode)))), expected)


def test_an_override_that_comes_after_the_first_run_is_seen():
    model = narrow()
    for_sampling(model)
    model.load = lambda *args, **kwargs: None
    with pytest.raises(ValueError, match="replaced load"):
        for_sampling(model)


def test_an_override_that_its_pack_hands_to_clones_is_no_obstacle():
    def override(_, clone):
        clone.pin_weight_to_device = lambda key: None

    model = narrow()
    model.add_callback(CallbacksMP.ON_CLONE, override)
    assert instance_overrides(moded(model.clone())) == ["pin_weight_to_device"]


def test_data_and_methods_that_were_put_back_or_are_ours_are_no_overrides():
    model = narrow()
    model.load, model.on_done = model.load, print
    with overrides.loaded_with(model, []):
        assert instance_overrides(model) == []


def test_the_sampler_frees_a_model_whose_patch_closes_over_its_own_clone():
    def patched(model):
        clone = model.clone()
        clone.set_model_sampler_post_cfg_function(lambda arguments: clone and arguments["denoised"])
        return clone

    model = patched(narrow())
    sample(for_sampling(model), **BRIEFLY)
    network = weakref.ref(model.model.diffusion_model)
    del model
    gc.collect()
    assert network() is None


def test_the_samplers_clone_goes_with_its_model_and_is_not_inherited():
    model = narrow()
    clone = weakref.ref(for_sampling(model))
    assert for_sampling(model.clone()) is not clone()
    del model
    assert clone() is None
