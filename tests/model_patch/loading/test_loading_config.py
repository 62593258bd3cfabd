"""A Diffusers folder's config.json."""

import pytest
import torch
from sparse_checkpoints import hole, qwen_weights, write_file, write_folder

from qwen_fast.model_patch.loading.config import UNKNOWN_METHOD
from qwen_fast.model_patch.loading.errors import CheckpointError
from qwen_fast.model_patch.loading.model import load_model, read_checkpoint

MARKER = "__index_timestep_zero__"
LAYERED = {"time_text_embed.addition_t_embedding.weight": hole(2, 3072)}


def test_the_config_that_diffusers_writes_is_accepted(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    with torch.device("meta"):
        model = diffusers.QwenImageTransformer2DModel(num_layers=2).bfloat16()
    shard = write_folder(tmp_path, model.state_dict())[1]
    model.save_config(tmp_path)
    weights, _, reference_method = read_checkpoint(shard)
    assert weights.keys() == qwen_weights(2).keys()
    assert reference_method is None


@pytest.mark.parametrize(
    ("config", "extra", "method"),
    [
        ({"zero_cond_t": True}, {}, "index_timestep_zero"),
        ({"use_additional_t_cond": True, "use_layer3d_rope": True}, LAYERED, "negative_index"),
        ({"use_layer3d_rope": True}, {}, "negative_index"),
    ],
    ids=["edit-2511", "layered", "layered-rope-alone"],
)
def test_the_config_chooses_the_variant(tmp_path, config, extra, method):
    shard = write_folder(tmp_path, qwen_weights() | extra, config)[2]
    model = load_model(str(shard)).model.diffusion_model
    assert model.default_ref_method == method
    assert hasattr(model.time_text_embed, "addition_t_embedding") == bool(extra)
    assert (MARKER in model.state_dict()) == ("zero_cond_t" in config)


@pytest.mark.parametrize(
    ("name", "applies"),
    [
        ("edit/diffusion_pytorch_model.safetensors", True),
        ("transformer/qwen_image_edit_2509.safetensors", False),
        ("diffusion_models/qwen_image_bf16.safetensors", False),
    ],
)
def test_a_config_applies_only_to_diffusers_weights(tmp_path, caplog, name, applies):
    caplog.set_level("INFO")
    file = write_file(tmp_path / name, qwen_weights())
    file.with_name("config.json").write_text('{"zero_cond_t": true}')
    assert (MARKER in read_checkpoint(file)[0]) == applies
    assert ("sets the reference method" if applies else "ignoring") in caplog.text


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"num_layers": 60}, "num_layers to 60, but the weights have 1"),
        ({"axes_dims_rope": [32, 48, 48]}, "axes_dims_rope"),
        ({"num_attention_heads": 48, "attention_head_dim": 64}, "num_attention_heads"),
        ({"use_additional_t_cond": True}, "use_additional_t_cond"),
        ({"zero_cond_t": True, "use_layer3d_rope": True}, "cannot run zero_cond_t"),
        ([], "JSON object"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(tmp_path, config, cause):
    shard = write_folder(tmp_path, qwen_weights(), config)[0]
    with pytest.raises(CheckpointError, match=rf"{cause}.*\nFile: config\.json"):
        load_model(str(shard))


@pytest.mark.parametrize("shared", [False, True])
def test_renamed_shards_take_the_config_only_of_a_folder_of_their_own(tmp_path, shared):
    shards = write_folder(tmp_path, qwen_weights(), {"zero_cond_t": True}, index=False)
    shards = [shard.rename(tmp_path / shard.name.replace("diffusion_pytorch_model", "edit")) for shard in shards]
    if shared:
        write_file(tmp_path / "diffusion_pytorch_model.safetensors", qwen_weights())
    assert (MARKER in read_checkpoint(shards[0])[0]) != shared


@pytest.mark.parametrize(
    "text",
    [
        '{"zero_cond_t": true, "num_layers": 60}',
        '{"zero_cond_t": true, "_class_name": "FluxTransformer2DModel"}',
        '{"joint_attention_dim": 4096, "axes_dims_rope": [32, 48, 48]}',
        '{"architectures": ["Qwen2_5_VLForConditionalGeneration"], "num_attention_heads": 28}',
        "{",
    ],
)
def test_a_single_file_beside_a_stale_or_foreign_config_loads_without_it(tmp_path, caplog, text):
    file = write_file(tmp_path / "diffusion_pytorch_model.safetensors", qwen_weights())
    file.with_name("config.json").write_text(text)
    weights, _, reference_method = read_checkpoint(file)
    assert (weights.keys(), reference_method) == (qwen_weights().keys(), UNKNOWN_METHOD)
    assert f"ignoring {file.with_name('config.json')}" in caplog.text
