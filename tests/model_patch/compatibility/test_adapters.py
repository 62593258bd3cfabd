"""DoRA and LoHa files, and training a LoRA with ComfyUI's own node."""

import pytest
import torch
from comfy_extras.nodes_train import TrainLoraNode
from comparing import follow_stock, narrow
from sampling import HEADS, assert_fast_path, moded, sample, text
from stock_nodes import saved, with_lora

from qwen_fast.tools.seeded import ATTENTION, MLP, MODULATION, Recipe, seeded_latent, seeded_lora
from qwen_fast.tools.seeded.weights import normal

EVERYWHERE = ATTENTION + MLP + MODULATION
LAYERS = {
    f"lora_unet_{layer.name.replace('.', '_')}": layer
    for layer in Recipe(2, HEADS).layers()
    if layer.kind in EVERYWHERE
}
RANK = 4


def test_dora():
    lora = seeded_lora(2, HEADS, size=0.5, targets=EVERYWHERE)
    scales = {f"{key}.dora_scale": 1 + 0.5 * normal(key, (layer.outputs, 1), 0) for key, layer in LAYERS.items()}
    without_scales = sample(with_lora(narrow(), saved("loras", "dora_without_scales", lora)))
    follow_stock(with_lora(narrow(), saved("loras", "dora", lora | scales)), unlike=without_scales)


def test_loha():
    loha = {}
    for key, layer in LAYERS.items():
        for name in (f"{key}.hada_w1", f"{key}.hada_w2"):
            loha[f"{name}_a"] = normal(f"{name}_a", (layer.outputs, RANK), 0) * RANK**-0.5
            loha[f"{name}_b"] = normal(f"{name}_b", (RANK, layer.inputs), 0) * layer.inputs**-0.25
    follow_stock(with_lora(narrow(), saved("loras", "loha", loha)), unlike=sample(narrow()))


def train(model):
    """The LoRA's weights after two steps."""
    defaults = {field.id: getattr(field, "default", None) for field in TrainLoraNode.define_schema().inputs}
    settings = {"model": model, "steps": 2, "rank": RANK, "training_dtype": "bf16", "lora_dtype": "fp32"}
    latent = {"samples": normal("picture", seeded_latent(32, 32)["samples"].shape, 0)}
    torch.manual_seed(0)
    inputs = defaults | settings | {"latents": latent, "positive": text()}
    return TrainLoraNode.execute(**{name: [value] for name, value in inputs.items()})[0]


@pytest.mark.parametrize("mode", ["fast", "8bit"])
def test_training_gives_stocks_lora_and_leaves_the_model_fast(mode, trained_by_stock):
    ours = moded(narrow(), mode)
    before = sample(ours)
    torch.testing.assert_close(train(ours), trained_by_stock, rtol=0, atol=0)
    assert torch.equal(sample(ours), before)
    assert_fast_path(ours)


@pytest.fixture(scope="module")
def trained_by_stock():
    with torch.inference_mode():
        lora = train(narrow())
    assert any(weight.any() for name, weight in lora.items() if name.endswith(".diff_b"))  # these start as zeros
    return lora
