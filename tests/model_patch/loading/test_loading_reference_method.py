"""Edits with weights that may or may not be Edit-2511."""

import comfy.sd
import node_helpers
import pytest
import torch
from comparing import assert_matches, narrow
from sampling import assert_fast_path, moded, sample, text
from sparse_checkpoints import hole, qwen_weights, write_file, write_folder

from qwen_fast.model_patch.loading import load_model
from qwen_fast.tools.seeded import seeded_latent
from qwen_fast.tools.seeded.weights import normal

JOB = {"size": (32, 32), "steps": 1, "cfg": 1.0}
MARKER = {"__index_timestep_zero__": hole(0)}
LAYERED = {"time_text_embed.addition_t_embedding.weight": hole(2, 3072)}
ADVICE = r"^The reference method is unknown.*Edit Model Reference Method.*config\.json.*\nFile: "


@pytest.fixture
def load(monkeypatch):
    """Reads the files, and has ComfyUI build a narrow model in place of theirs."""

    def load(file):
        built = narrow(1)
        with monkeypatch.context() as patch:
            patch.setattr(comfy.sd, "load_diffusion_model_state_dict", lambda *_, **__: built)
            return load_model(str(file))

    return load


def edit(method=None):
    reference = normal("reference", seeded_latent(32, 32)["samples"].shape, 0)
    values = {"reference_latents": [reference]} | ({"reference_latents_method": method} if method else {})
    return node_helpers.conditioning_set_values(text(), values)


def single(folder, name, extra=None, config=None):
    file = write_file(folder / f"{name}.safetensors", qwen_weights() | (extra or {}))
    if config:
        file.with_name("config.json").write_text(config)
    return file


def among_others(file):
    single(file.parent, "another")
    return file


def renamed_shard(folder):
    shards = write_folder(folder, qwen_weights(), {"zero_cond_t": True}, index=False)
    renamed = [shard.rename(folder / shard.name.replace("diffusion_pytorch_model", "edit")) for shard in shards]
    return renamed[0]


AMBIGUOUS = {
    "shards": lambda folder: write_folder(folder, qwen_weights())[0],
    "renamed shards among others": lambda folder: among_others(renamed_shard(folder)),
    "diffusers' name": lambda folder: single(folder, "diffusion_pytorch_model"),
    "damaged config": lambda folder: single(folder, "diffusion_pytorch_model", config="{"),
    "renamed beside its config": lambda folder: single(folder, "edit", config='{"zero_cond_t": true}'),
    "named 2511": lambda folder: single(folder, "qwen_edit_2511_merged"),
}
TOLD = {
    "2509's folder": lambda folder: write_folder(folder, qwen_weights(), {"num_layers": 1})[0],
    "2511's folder": lambda folder: write_folder(folder, qwen_weights(), {"zero_cond_t": True})[0],
    "layered shards": lambda folder: write_folder(folder, qwen_weights() | LAYERED)[0],
    "comfyui's 2511": lambda folder: single(folder, "qwen_image_edit_2511_bf16", MARKER),
    "comfyui's 2509": lambda folder: single(folder, "qwen_image_edit_2509_bf16"),
    "a stray config": lambda folder: among_others(single(folder, "edit_2509", config='{"zero_cond_t": true}')),
    "a date in the name": lambda folder: single(folder, "edit_20251103"),
}


@pytest.mark.parametrize("write", AMBIGUOUS.values(), ids=AMBIGUOUS)
def test_an_edit_stops_where_nothing_tells_the_method(tmp_path, load, caplog, write):
    file = write(tmp_path)
    patcher = load(file)
    assert f"nothing tells whether {file} is Edit-2511" in caplog.text
    for mode in ("fast", "off"):
        with pytest.raises(ValueError, match=ADVICE + file.name):
            sample(moded(patcher, mode), edit(), **JOB)


@pytest.mark.parametrize("write", TOLD.values(), ids=TOLD)
def test_an_edit_runs_where_the_files_tell_the_method(tmp_path, load, write):
    patcher = load(write(tmp_path))
    method = patcher.model.diffusion_model.default_ref_method
    assert torch.equal(sample(patcher, edit(), **JOB), sample(narrow(1), edit(method), **JOB))


@pytest.mark.parametrize("prompt", [text(), edit("index"), edit("index_timestep_zero")], ids=["text", "2509", "2511"])
def test_text_to_image_and_a_method_from_the_workflow_need_no_config(tmp_path, load, prompt):
    ours = moded(load(AMBIGUOUS["shards"](tmp_path)), "exact")
    assert_matches("exact", sample(ours, prompt, **JOB), sample(narrow(1), prompt, **JOB))
    assert_fast_path(ours, graphs=False)


def test_the_negative_prompt_needs_the_method_only_where_the_model_sees_it(tmp_path, load):
    patcher, prompts = load(AMBIGUOUS["shards"](tmp_path)), (edit("index_timestep_zero"), edit())
    assert torch.equal(sample(patcher, *prompts, **JOB), sample(narrow(1), *prompts, **JOB))
    with pytest.raises(ValueError, match=ADVICE):
        sample(patcher, *prompts, **JOB | {"cfg": 2.0})
