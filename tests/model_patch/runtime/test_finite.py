"""Whom the error for a NaN latent blames."""

import pytest
import torch
from comparing import narrow
from sampling import moded, sample
from stock_nodes import WIDTH, saved, with_lora

LAYER = "transformer_blocks.1.img_mlp.net.2"


def cause(patcher, mode="fast"):
    with pytest.raises(RuntimeError, match="black image") as caught:
        sample(moded(patcher, mode), size=(32, 32), steps=1, cfg=1.0)
    return str(caught.value)


@pytest.mark.parametrize(("format", "mode"), [("bf16", "fast"), ("bf16", "8bit"), ("fp8", "exact")])
def test_a_nan_in_the_model_file_is_not_blamed_on_a_lora_or_the_mode(format, mode):
    model = narrow(format=format)
    model.model.diffusion_model.get_submodule(LAYER).weight.data[3, 5] = torch.nan
    message = cause(with_lora(model), mode)
    assert f"the model file, whose diffusion_model.{LAYER}.weight" in message
    assert "LoRA" not in message


def test_a_nan_in_a_quantised_files_scale_is_found():
    model = narrow(format="fp8_scaled")
    model.model.diffusion_model.get_submodule(LAYER).weight._params.scale.fill_(torch.nan)
    assert f"the model file, whose diffusion_model.{LAYER}.weight" in cause(model)


def test_a_nan_in_a_lora_is_not_blamed_on_the_weight_that_it_was_baked_into():
    factors = {"lora_up": torch.full((WIDTH, 2), torch.nan), "lora_down": torch.ones(2, 4 * WIDTH)}
    file = saved("loras", "nan", {f"diffusion_model.{LAYER}.{name}.weight": w for name, w in factors.items()})
    assert f"a damaged LoRA or merged model, whose patch for diffusion_model.{LAYER}" in cause(
        with_lora(narrow(), file)
    )


def test_a_sound_lora_on_a_sound_model_is_suspected_of_its_strength():
    assert "too high a strength" in cause(with_lora(narrow(), strength=1e38))
