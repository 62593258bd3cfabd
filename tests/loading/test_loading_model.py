"""Whole models, against the stock loader."""

import comfy.sd
import folder_paths
import nodes
import pytest
import torch
from comfy.quant_ops import QuantizedTensor
from sparse_checkpoints import TEXT_QKV, hole, quant_entry, qwen_weights, with_merged_text_qkv, write_file, write_folder

from qwen_fast.model_patch.loading import load_model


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
