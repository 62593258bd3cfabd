"""Whole models, against the stock loader."""

import comfy.sd
import folder_paths
import nodes
import pytest
import safetensors.torch
import torch
from comfy.quant_ops import QuantizedTensor
from sampling import assert_fast_path, moded, sample
from sparse_checkpoints import TEXT_QKV, hole, quant_entry, qwen_weights, with_merged_text_qkv, write_file, write_folder

from qwen_fast.model_patch.loading import load_model
from qwen_fast.tools.seeded import seeded_conditioning


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()


def description(patcher):
    """What decides how a model computes, short of most weights' values."""
    model = patcher.model
    weights = model.diffusion_model.state_dict()
    return {
        "patcher": (type(patcher), patcher.is_dynamic(), patcher.load_device, patcher.offload_device),
        "model": (type(model), model.get_dtype(), model.manual_cast_dtype, model.diffusion_model.default_ref_method),
        "options": (model.model_config.optimizations, model.model_config.quant_config, patcher.cached_patcher_init[1]),
        "layers": [type(layer).__qualname__ for layer in model.diffusion_model.modules()],
        "weights": {name: (tensor.dtype, tensor.shape) for name, tensor in weights.items()},
        "values": weights["img_in.bias"].float().tolist(),
    }


@pytest.mark.parametrize("weight_dtype", nodes.UNETLoader.INPUT_TYPES()["required"]["weight_dtype"][0])
def test_each_weight_dtype_gives_the_stock_loaders_model(tmp_path, monkeypatch, weight_dtype):
    weights = qwen_weights() | {"img_in.bias": random(3072), "__index_timestep_zero__": torch.empty(0)}
    file = write_file(tmp_path / "qwen.safetensors", weights)
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "diffusion_models", ([str(tmp_path)], {".safetensors"}))
    stock = description(nodes.UNETLoader().load_unet(file.name, weight_dtype)[0])
    assert description(load_model(str(file), weight_dtype)) == stock


def test_a_mixed_precision_file_gives_the_stock_loaders_model(tmp_path):
    layer = {
        "weight": hole(3072, 3072, dtype=torch.float8_e4m3fn),
        "weight_scale": torch.tensor(0.5),
        "comfy_quant": quant_entry(format="float8_e4m3fn"),
    }
    weights = qwen_weights() | {f"{TEXT_QKV[0]}.{name}": tensor for name, tensor in layer.items()}
    path = str(write_file(tmp_path / "mixed.safetensors", weights))
    stock = description(comfy.sd.load_diffusion_model(path))
    ours = load_model(path)
    assert description(ours) == stock
    assert isinstance(ours.model.diffusion_model.get_submodule(TEXT_QKV[0]).weight, QuantizedTensor)


def test_comfyui_can_reload_a_folder_with_merged_text_qkv(tmp_path):
    weight, bias = random(9216, 3072), random(9216)
    weights = with_merged_text_qkv(qwen_weights(), weight=weight, bias=bias)
    original = load_model(str(write_folder(tmp_path, weights, {"zero_cond_t": True})[1]))
    reloaded = original.clone(disable_dynamic=True, force_deepcopy=True)
    assert reloaded.model is not original.model
    for model in (original.model.diffusion_model, reloaded.model.diffusion_model):
        layers = [model.get_submodule(name) for name in TEXT_QKV]
        assert torch.equal(torch.cat([layer.weight for layer in layers]).bfloat16().cpu(), weight)
        assert torch.equal(torch.cat([layer.bias for layer in layers]).bfloat16().cpu(), bias)
        assert model.default_ref_method == "index_timestep_zero"


def test_an_unknown_weight_dtype_lists_the_choices():
    with pytest.raises(ValueError, match=r"'fp4'.*fp8_e5m2"):
        load_model("qwen.safetensors", "fp4")


def test_merged_text_qkv_samples_like_separate_layers(tmp_path, model_file):
    """With a card this goes through dynamic VRAM, which reads each third straight from its range of the file."""
    weights = safetensors.torch.load_file(model_file)
    for name in [name for name in weights if ".add_q_proj." in name]:
        parts = [weights.pop(name.replace("add_q_proj", f"add_{part}_proj")) for part in "qkv"]
        weights[name.replace("add_q_proj", "to_added_qkv")] = torch.cat(parts)
    safetensors.torch.save_file(weights, tmp_path / "merged.safetensors")
    job = {
        "positive": seeded_conditioning(5),
        "negative": seeded_conditioning(5),
        "size": (32, 32),
        "steps": 1,
        "cfg": 1.0,
    }
    with torch.inference_mode():
        merged, apart = (moded(load_model(path, "default")) for path in (tmp_path / "merged.safetensors", model_file))
    assert torch.equal(sample(merged, **job), sample(apart, **job))
    assert_fast_path(merged, graphs=False)
