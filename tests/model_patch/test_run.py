"""A run goes on with stock whatever happens to our set-up, and however it is called."""

import pytest
import torch
from comfy.patcher_extension import WrappersMP
from comparing import leave_to_stock, narrow
from sampling import moded, sample

from qwen_fast.model_patch.qwen_image.modulation import Modulation
from qwen_fast.model_patch.status import last_status


@pytest.mark.parametrize("mode", ["off", "exact"])
def test_an_outer_wrapper_may_pass_arguments_by_keyword(mode):
    def by_keyword(executor, noise, latent, sampler, sigmas, mask, callback, quiet, seed, **kwargs):
        return executor(noise, latent_image=latent, sampler=sampler, sigmas=sigmas, seed=seed, **kwargs)

    stock = narrow(1)
    stock.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, "outer", by_keyword)
    ours = moded(stock, mode)
    assert torch.equal(sample(ours), sample(stock))
    assert last_status(ours)["steps"] == 3


def test_a_renamed_private_attribute_leaves_the_run_to_stock():
    stock = narrow(1, format="fp8_scaled")
    sample(stock)
    for module in stock.model.modules():
        vars(module).pop("_full_precision_mm_config", None)
    stock.model.state_dict = dict  # ComfyUI reads the old name only there
    leave_to_stock(stock, "_full_precision_mm_config")
    with pytest.raises(RuntimeError, match=r"_full_precision_mm_config.*strict"):
        sample(moded(stock, strict=True))


def test_a_failure_after_the_load_does_too(monkeypatch):
    monkeypatch.setattr(Modulation, "__init__", lambda *_: {}["a key"])
    leave_to_stock(narrow(1), "a key")
