"""The table of expected weights, and the errors for files that hold something else."""

import importlib.util

import comfy.ldm
import comfy.ops
import pytest
import torch
from comfy.ldm.qwen_image.model import QwenImageTransformer2DModel
from sparse_checkpoints import hole, qwen_weights, write_file, write_folder

from qwen_fast.model_patch.loading.errors import CheckpointError
from qwen_fast.model_patch.loading.layout import expected_shapes
from qwen_fast.model_patch.loading.model import load_model, read_checkpoint

HOST_HAS_21 = importlib.util.find_spec("comfy.ldm.qwen_image21") is not None
LAYER = "transformer_blocks.0.img_mlp.net.2"


def refusal(tmp_path, weights):
    with pytest.raises(CheckpointError, match=r"chosen\.safetensors") as caught:
        load_model(str(write_file(tmp_path / "chosen.safetensors", weights)))
    return str(caught.value)


@pytest.fixture
def weights21():
    diffusers = pytest.importorskip("diffusers")
    with torch.device("meta"):
        return diffusers.QwenImage21Transformer2DModel(num_layers=2).bfloat16().state_dict()


@pytest.fixture
def host_with_21(tmp_path, monkeypatch):
    """Only the package's presence matters up to the point where ComfyUI builds the model."""
    (tmp_path / "ldm" / "qwen_image21").mkdir(parents=True)
    monkeypatch.setattr(comfy.ldm, "__path__", [*comfy.ldm.__path__, str(tmp_path / "ldm")])


def test_the_table_is_what_comfyui_builds():
    class Operations(comfy.ops.disable_weight_init):
        Linear = torch.nn.Linear  # ComfyUI's own has no weight until it is loaded, under dynamic VRAM.

    model = QwenImageTransformer2DModel(num_layers=2, device="meta", operations=Operations)
    assert expected_shapes(2) == {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize(
    "name",
    [
        "lora_unet_transformer_blocks_0_attn_to_q.lora_down.weight",
        f"transformer.{LAYER}.lora_A.weight",
        f"{LAYER}.lora_A.default.weight",
        f"{LAYER}.lora.down.weight",
        f"diffusion_model.{LAYER}.lokr_w1",
    ],
)
def test_a_lora_is_called_a_lora(tmp_path, name):
    assert "it is a LoRA" in refusal(tmp_path, {name: hole(4, 3072)})


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        ({"double_blocks.0.img_attn.qkv.weight": hole(12, 4)}, "another architecture"),
        ({"decoder.conv1.weight": hole(4, 4, 3, 3)}, "it is a VAE"),
        ({"decoder.conv_in.weight": hole(4, 4, 3, 3)}, "it is a VAE"),
        ({"model.embed_tokens.weight": hole(8, 4)}, "it is a text encoder"),
        ({"model.language_model.embed_tokens.weight": hole(8, 4)}, "it is a text encoder"),
        ({"text_model.embeddings.token_embedding.weight": hole(8, 4)}, "it is a text encoder"),
        ({"encoder.block.0.layer.0.SelfAttention.k.weight": hole(4, 4)}, "it is a text encoder"),
        (
            {"vae.decoder.conv_in.weight": hole(4), "text_encoders.encoder.block.0.k": hole(4)},
            "another architecture",
        ),
        ({}, "it holds no weights"),
        (qwen_weights() | {"txt_norm.weight": hole(2560)}, "another architecture"),
        (qwen_weights() | {"controlnet_blocks.0.weight": hole(4, 4)}, "ControlNet"),
        (qwen_weights() | {f"{LAYER}.qweight": hole(4, 4)}, "Nunchaku"),
        (qwen_weights() | {f"{LAYER}.weight": hole(3072, 64)}, f"{LAYER}.weight has shape [3072, 64]"),
    ],
)
def test_other_contents_are_named(tmp_path, weights, cause):
    assert cause in refusal(tmp_path, weights)


@pytest.mark.parametrize("lost", ["txt_norm.weight", "img_in.weight", "proj_out.bias", f"{LAYER}.weight"])
def test_a_missing_weight_is_named(tmp_path, lost):
    weights = qwen_weights()
    del weights[lost]
    assert f"missing weights: {lost}." in refusal(tmp_path, weights)


def test_a_missing_block_is_named(tmp_path):
    weights = {name: tensor for name, tensor in qwen_weights(3).items() if "blocks.1." not in name}
    assert "missing weights: transformer_blocks.1." in refusal(tmp_path, weights)


def test_a_renamed_shard_is_told_to_keep_its_name(tmp_path):
    weights = {name: tensor for name, tensor in qwen_weights(2).items() if "blocks.1." in name}
    assert "one shard of a set" in refusal(tmp_path, weights)


@pytest.mark.skipif(HOST_HAS_21, reason="this ComfyUI has Qwen-Image 2.1")
def test_21_asks_for_a_newer_comfyui(tmp_path, weights21):
    assert "Qwen-Image 2.1, which this ComfyUI does not have yet. Update ComfyUI" in refusal(tmp_path, weights21)


@pytest.mark.usefixtures("host_with_21")
@pytest.mark.parametrize("merged_mlp", [False, True])
def test_21_is_handed_unchanged_to_a_comfyui_that_has_it(tmp_path, weights21, merged_mlp):
    for mlp in ("transformer_blocks.0.img_mlp", "transformer_blocks.1.img_mlp") if merged_mlp else ():
        halves = [weights21.pop(f"{mlp}.{half}.weight") for half in ("gate_layer", "proj")]
        weights21[f"{mlp}.gate_up.weight"] = torch.cat(halves)
    shard = write_folder(tmp_path, weights21, {"num_layers": 2, "num_attention_heads": 32})[0]
    assert read_checkpoint(shard)[0].keys() == weights21.keys()


@pytest.mark.usefixtures("host_with_21")
def test_21_with_a_missing_weight_is_refused(tmp_path, weights21):
    del weights21["modulation.1.weight"]
    assert "missing weights: modulation.1.weight" in refusal(tmp_path, weights21)


@pytest.mark.parametrize("model", ["", "model.diffusion_model."])
@pytest.mark.parametrize("lora", ["", "diffusion_model.", "lora_unet_"])
def test_leftover_lora_weights_are_dropped_with_a_warning(tmp_path, caplog, model, lora):
    weights = {model + name: tensor for name, tensor in qwen_weights().items()}
    file = write_file(tmp_path / "merged.safetensors", {f"{lora}{LAYER}.lora_A.weight": hole(4, 12288)} | weights)
    assert read_checkpoint(file)[0].keys() == qwen_weights().keys()
    assert "LoRA weights" in caplog.text


def test_text_layers_may_be_pruned_from_the_last_block_only(tmp_path):
    def without_text_output(block):
        layers = ("attn.add_q_proj", "attn.norm_added_q", "attn.to_add_out", "txt_mlp")
        pruned = tuple(f"transformer_blocks.{block}.{layer}" for layer in layers)
        return {name: tensor for name, tensor in qwen_weights(2).items() if not name.startswith(pruned)}

    stale = {"transformer_blocks.1.txt_mlp.net.2.weight_scale": torch.tensor(2.0)}
    weights = read_checkpoint(write_file(tmp_path / "pruned.safetensors", without_text_output(1) | stale))[0]
    assert {name: tuple(tensor.shape) for name, tensor in weights.items()} == expected_shapes(2)
    assert not weights["transformer_blocks.1.attn.to_add_out.weight"].any()
    assert "missing weights: transformer_blocks.0." in refusal(tmp_path, without_text_output(0))
