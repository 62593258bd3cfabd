"""Finding a checkpoint's files, and the errors for files that are not whole."""

import json
import os

import pytest
import torch
from sparse_checkpoints import TEXT_QKV, index_of, qwen_weights, write_file, write_folder

from qwen_fast.model_patch.loading import files as loading_files
from qwen_fast.model_patch.loading.files import CheckpointError
from qwen_fast.model_patch.loading.model import load_model, read_checkpoint

SMALL = {f"layer{i}.weight": torch.full((4,), float(i)) for i in range(6)}


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("chosen", range(3))
def test_any_shard_reads_the_whole_set(tmp_path, chosen, index):
    shards = write_folder(tmp_path, SMALL, index=index)
    weights, _ = loading_files.read(loading_files.file_set(shards[chosen]))
    torch.testing.assert_close(weights, SMALL)


def test_an_index_may_name_its_shards_freely(tmp_path):
    files = [write_file(tmp_path / name, SMALL) for name in ("first.safetensors", "second.safetensors")]
    index_of(files[0]).write_text(json.dumps({"weight_map": {"a": files[0].name, "b": files[1].name}}))
    assert loading_files.file_set(files[1]) == files


def test_other_models_in_the_folder_are_left_alone(tmp_path):
    shards = write_folder(tmp_path, SMALL)
    (tmp_path / "another.safetensors.index.json").write_text("{")
    single = write_file(tmp_path / "qwen.safetensors", SMALL)
    assert loading_files.file_set(single) == [single]
    assert loading_files.file_set(shards[0]) == shards


def test_shards_may_be_links_as_in_a_download_cache(tmp_path):
    shards = write_folder(tmp_path / "snapshot", SMALL)
    for number, shard in enumerate(shards):
        shard.symlink_to(shard.rename(tmp_path / f"blob{number}"))
    weights, _ = loading_files.read(loading_files.file_set(shards[0]))
    torch.testing.assert_close(weights, SMALL)


def test_quantisation_metadata_is_gathered_from_every_shard(tmp_path):
    files = [
        write_file(tmp_path / f"{layer}.safetensors", SMALL, {"_quantization_metadata": json.dumps({"layers": layers})})
        for layer, layers in (("a", {"a": {"format": "nvfp4"}}), ("b", {"b": {"format": "mxfp8"}}))
    ]
    _, metadata = loading_files.read(files)
    assert json.loads(metadata["_quantization_metadata"])["layers"].keys() == {"a", "b"}


def test_a_pickled_checkpoint_is_read(tmp_path):
    torch.save({"state_dict": SMALL | {"step": 3}}, tmp_path / "model.pt")
    weights, _ = loading_files.read([tmp_path / "model.pt"])
    torch.testing.assert_close(weights, SMALL)


@pytest.mark.parametrize("prefix", ["model.diffusion_model.", "diffusion_model.", "transformer."])
def test_a_name_prefix_and_other_models_weights_are_dropped(tmp_path, prefix):
    stored = {prefix + name: tensor for name, tensor in qwen_weights().items()} | {"vae.conv.weight": torch.ones(4)}
    formats = json.dumps({"layers": {prefix + TEXT_QKV[0]: {"format": "float8_e4m3fn"}}})
    file = write_file(tmp_path / "all.safetensors", stored, {"_quantization_metadata": formats})
    assert read_checkpoint(file)[0].keys() == {*qwen_weights(), f"{TEXT_QKV[0]}.comfy_quant"}


@pytest.mark.parametrize("index", [True, False])
def test_a_missing_shard_is_named(tmp_path, index):
    shards = write_folder(tmp_path, SMALL, index=index)
    shards[2].unlink()
    with pytest.raises(CheckpointError, match=f"{shards[0].name}: missing shard {shards[2].name}"):
        load_model(str(shards[0]))


@pytest.mark.parametrize("size", [0, 5, 8, 100, 1_000_000, -1])
def test_a_truncated_file_is_incomplete(tmp_path, size):
    file = write_file(tmp_path / "cut.safetensors", qwen_weights())
    os.truncate(file, size % file.stat().st_size)
    with pytest.raises(CheckpointError, match=r"cut\.safetensors: the file is incomplete"):
        load_model(str(file))


def test_the_truncated_shard_is_named_rather_than_the_chosen_one(tmp_path):
    shards = write_folder(tmp_path, SMALL)
    os.truncate(shards[1], shards[1].stat().st_size - 1)
    with pytest.raises(CheckpointError, match=f"{shards[1].name}: the file is incomplete"):
        load_model(str(shards[0]))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("page.safetensors", b"<!DOCTYPE html><html></html>", "not a safetensors file"),
        ("zeros.safetensors", bytes(64), "header is damaged"),
        ("list.safetensors", (2).to_bytes(8, "little") + b"[]", "header is damaged"),
        ("cut.pt", b"PK\x03\x04", "damaged, incomplete"),
    ],
)
def test_a_file_that_is_no_checkpoint_is_named(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(CheckpointError, match=f"{name}: .*{cause}"):
        load_model(str(tmp_path / name))


def test_damaged_quantisation_metadata_is_named(tmp_path):
    file = write_file(tmp_path / "q.safetensors", SMALL, {"_quantization_metadata": "{}"})
    with pytest.raises(CheckpointError, match=r"q\.safetensors: its quantisation metadata"):
        load_model(str(file))


@pytest.mark.parametrize("content", ["{", "[]", "{}", '{"weight_map": {"a": 1}}'])
def test_a_damaged_index_is_named(tmp_path, content):
    shard = write_folder(tmp_path, SMALL)[0]
    index_of(shard).write_text(content)
    with pytest.raises(CheckpointError, match=r"index\.json: it "):
        load_model(str(shard))


@pytest.mark.parametrize("name", ["../out.safetensors", "..\\out.safetensors", "{outside}", "C:out.safetensors", ".."])
def test_an_index_cannot_lead_outside_its_folder(tmp_path, name):
    outside = write_file(tmp_path / "out.safetensors", SMALL)
    shard = write_folder(tmp_path / "transformer", SMALL)[0]
    index_of(shard).write_text(json.dumps({"weight_map": {"a": shard.name, "b": name.format(outside=outside)}}))
    with pytest.raises(CheckpointError, match=r"index\.json: the shard name .* own folder"):
        load_model(str(shard))
