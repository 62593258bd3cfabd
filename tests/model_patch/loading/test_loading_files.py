"""Finding a checkpoint's files, and the errors for files that are not whole."""

import json
import os

import comfy.sd
import pytest
import torch
from sparse_checkpoints import TEXT_QKV, hole, index_of, qwen_weights, with_merged_text_qkv, write_file, write_folder

from qwen_fast.model_patch.loading import files as loading_files
from qwen_fast.model_patch.loading.errors import CheckpointError
from qwen_fast.model_patch.loading.model import load_model, read_checkpoint
from qwen_fast.model_patch.loading.shards import file_set

SMALL = {f"layer{i}.weight": torch.full((4,), float(i)) for i in range(6)}


def marked(mark, prefix="", blocks=1):
    """A whole model that `mark_of` tells from others."""
    weights = qwen_weights(blocks) | {"img_in.bias": torch.full((3072,), mark, dtype=torch.bfloat16)}
    return {prefix + name: tensor for name, tensor in weights.items()}


def mark_of(file):
    return read_checkpoint(file)[0]["img_in.bias"][0]


def stop_download(file, missing):
    """Leaves the file at its full length, with zeros for its last `missing` bytes."""
    size = file.stat().st_size
    os.truncate(file, size - missing)
    os.truncate(file, size)


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("chosen", range(3))
def test_any_shard_reads_the_whole_set(tmp_path, chosen, index):
    shards = write_folder(tmp_path, SMALL, index=index)
    weights, _ = loading_files.read(file_set(shards[chosen]))
    torch.testing.assert_close(weights, SMALL)


def test_an_index_may_name_its_shards_freely(tmp_path):
    files = [write_file(tmp_path / name, SMALL) for name in ("first.safetensors", "second.safetensors")]
    index_of(files[0]).write_text(json.dumps({"weight_map": {"a": files[0].name, "b": files[1].name}}))
    assert file_set(files[1]) == files


def test_other_models_in_the_folder_are_left_alone(tmp_path):
    shards = write_folder(tmp_path, SMALL)
    (tmp_path / "another.safetensors.index.json").write_text("{")
    single = write_file(tmp_path / "qwen.safetensors", SMALL)
    assert file_set(single) == [single]
    assert file_set(shards[0]) == shards


@pytest.mark.parametrize("name", ["qwen-image-merged", "qwen-edit-00001-of-00001", "qwen-1-of-1.fp8"])
def test_a_damaged_index_does_not_stop_a_model_whose_name_starts_alike(tmp_path, name):
    (tmp_path / "qwen.safetensors.index.json").write_text("{")
    file = write_file(tmp_path / f"{name}.safetensors", qwen_weights())
    assert read_checkpoint(file)[0].keys() == qwen_weights().keys()


def test_shards_may_be_links_as_in_a_download_cache(tmp_path):
    shards = write_folder(tmp_path / "snapshot", SMALL)
    for number, shard in enumerate(shards):
        shard.symlink_to(shard.rename(tmp_path / f"blob{number}"))
    weights, _ = loading_files.read(file_set(shards[0]))
    torch.testing.assert_close(weights, SMALL)


def test_quantisation_metadata_is_gathered_from_every_shard(tmp_path):
    files = [
        write_file(tmp_path / f"{layer}.safetensors", SMALL, {"_quantization_metadata": json.dumps({"layers": layers})})
        for layer, layers in (("a", {"a": {"format": "nvfp4"}}), ("b", {"b": {"format": "mxfp8"}}))
    ]
    _, metadata = loading_files.read(files)
    assert json.loads(metadata["_quantization_metadata"])["layers"].keys() == {"a", "b"}


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickled_checkpoint_is_read(tmp_path, zipped):
    torch.save({"state_dict": SMALL | {"step": 3}}, tmp_path / "model.pt", _use_new_zipfile_serialization=zipped)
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
    with pytest.raises(CheckpointError, match=rf"its set of 3 shards lacks {shards[2].name}.*\nFile: {shards[0].name}"):
        load_model(str(shards[0]))


@pytest.mark.parametrize("size", [5, 8, 100, 1_000_000, -1])
def test_a_truncated_file_is_incomplete(tmp_path, size):
    file = write_file(tmp_path / "cut.safetensors", qwen_weights())
    os.truncate(file, size % file.stat().st_size)
    with pytest.raises(CheckpointError, match=r"the file is incomplete.*\nFile: cut\.safetensors"):
        load_model(str(file))


def test_the_truncated_shard_is_named_rather_than_the_chosen_one(tmp_path):
    shards = write_folder(tmp_path, SMALL)
    os.truncate(shards[1], shards[1].stat().st_size - 1)
    with pytest.raises(CheckpointError, match=rf"the file is incomplete.*\nFile: {shards[1].name}"):
        load_model(str(shards[0]))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("empty.safetensors", b"", "the file is empty"),
        ("empty.pt", b"", "the file is empty"),
        ("page.safetensors", b"<!DOCTYPE html><html></html>", "not a safetensors file"),
        ("zeros.safetensors", bytes(64), "header is damaged"),
        ("list.safetensors", (2).to_bytes(8, "little") + b"[]", "header is damaged"),
        ("cut.pt", b"PK\x03\x04", "damaged, incomplete"),
        ("page.ckpt", b"<!DOCTYPE html><html></html>", "not a PyTorch checkpoint.*web page"),
        ("pointer.bin", b"version https://git-lfs.github.com/spec/v1\n", "not a PyTorch checkpoint.*Git LFS"),
        ("refusal.pt", b'{"error": "Not found"}', "not a PyTorch checkpoint"),
        ("renamed.ckpt", (2).to_bytes(8, "little") + b"{}", r"End its name in \.safetensors"),
        ("archive.safetensors", b"PK\x03\x04" + bytes(64), "it is a zip archive"),
    ],
)
def test_a_file_that_is_no_checkpoint_is_named(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(CheckpointError, match=rf"{cause}.*\nFile: {name}"):
        load_model(str(tmp_path / name))


def test_a_checkpoint_with_python_objects_gets_no_advice_to_load_them(tmp_path):
    torch.save(SMALL | {"folder": tmp_path}, tmp_path / "trained.ckpt")
    with pytest.raises(
        CheckpointError, match=r"^the file .* Python objects .* Use a safetensors file\.\nFile: trained"
    ):
        load_model(str(tmp_path / "trained.ckpt"))


def test_damaged_quantisation_metadata_is_named(tmp_path):
    file = write_file(tmp_path / "q.safetensors", SMALL, {"_quantization_metadata": "{}"})
    with pytest.raises(CheckpointError, match=r"its quantisation metadata.*\nFile: q\.safetensors"):
        load_model(str(file))


@pytest.mark.parametrize("content", ["{", "[]", "{}", '{"weight_map": {"a": 1}}'])
def test_a_damaged_index_is_named(tmp_path, content):
    shard = write_folder(tmp_path, SMALL)[0]
    index_of(shard).write_text(content)
    with pytest.raises(CheckpointError, match=r"it .*\nFile: .*index\.json"):
        load_model(str(shard))


@pytest.mark.parametrize("name", ["../out.safetensors", "..\\out.safetensors", "{outside}", "C:out.safetensors", ".."])
def test_an_index_cannot_lead_outside_its_folder(tmp_path, name):
    outside = write_file(tmp_path / "out.safetensors", SMALL)
    shard = write_folder(tmp_path / "transformer", SMALL)[0]
    index_of(shard).write_text(json.dumps({"weight_map": {"a": shard.name, "b": name.format(outside=outside)}}))
    with pytest.raises(CheckpointError, match=r"the shard name .* own folder.*\nFile: .*index\.json"):
        load_model(str(shard))


@pytest.mark.parametrize("name", ["ft-{}-of-2", "ft-0000{}-of-00002", "epoch-{}-of-10"])
@pytest.mark.parametrize("second_prefix", ["", "model.diffusion_model."])
def test_whole_models_that_are_numbered_like_shards_stay_apart(tmp_path, name, second_prefix):
    first = write_file(tmp_path / f"{name.format(1)}.safetensors", marked(1))
    second = write_file(tmp_path / f"{name.format(2)}.safetensors", marked(2, second_prefix))
    assert (mark_of(first), mark_of(second)) == (1, 2)


@pytest.mark.parametrize(("name", "blocks"), [("epoch-3-of-10", 1), ("epoch-00003-of-00010", 60)])
def test_a_numbered_whole_model_needs_no_others(tmp_path, name, blocks):
    file = write_file(tmp_path / f"{name}.safetensors", with_merged_text_qkv(qwen_weights(blocks)))
    file.with_name(file.name.replace("3-of", "4-of")).touch()  # The trainer is about to write this one.
    assert file_set(file) == [file]


def test_a_first_shard_that_looks_whole_is_not_taken_for_a_model(tmp_path):
    rest = {name: tensor for name, tensor in qwen_weights(2).items() if "blocks.1." in name}
    first = write_file(tmp_path / "m-00001-of-00002.safetensors", qwen_weights())
    second = write_file(tmp_path / "m-00002-of-00002.safetensors", rest)
    assert read_checkpoint(first)[0].keys() == qwen_weights(2).keys()
    second.unlink()
    with pytest.raises(CheckpointError, match=f"lacks {second.name}"):
        load_model(str(first))


def test_shards_that_disagree_are_refused(tmp_path):
    files = [write_file(tmp_path / f"m-{i}-of-2.safetensors", {"a.weight": torch.full((4,), i / 2)}) for i in (1, 2)]
    with pytest.raises(
        CheckpointError, match=r"another shard has other values for a\.weight.*\nFile: m-2-of-2\.safetensors"
    ):
        load_model(str(files[0]))


@pytest.mark.parametrize(
    ("own", "copy"),
    [("model.diffusion_model.", "ema."), ("model.diffusion_model.", ""), ("", "ema."), ("model.", "model.ema.")],
)
def test_of_two_copies_in_a_file_stocks_is_loaded(tmp_path, own, copy):
    file = write_file(tmp_path / "both.safetensors", marked(2, copy, blocks=2) | marked(1, own))
    stock = comfy.sd.load_diffusion_model(str(file), {"dtype": torch.bfloat16}).model.diffusion_model
    assert mark_of(file) == stock.img_in.bias[0] == 1
    assert read_checkpoint(file)[0].keys() == qwen_weights().keys()


def test_two_copies_of_which_stock_loads_neither_are_refused(tmp_path):
    file = write_file(tmp_path / "both.safetensors", marked(1, "ema.") | marked(2, "transformer."))
    with pytest.raises(CheckpointError, match=r"several models \(ema\., transformer\.\)"):
        load_model(str(file))


@pytest.mark.parametrize("missing", [100, 10_000, 100_000_000])
def test_a_download_that_was_preallocated_and_stopped_is_incomplete(tmp_path, missing):
    weights = qwen_weights()
    del weights["txt_norm.weight"]
    file = write_file(tmp_path / "cut.safetensors", weights | {"txt_norm.weight": torch.ones(3584).bfloat16()})
    stop_download(file, missing)
    with pytest.raises(
        CheckpointError, match=r"the file is incomplete.*zeros.*txt_norm\.weight.*\nFile: cut\.safetensors"
    ):
        load_model(str(file))


def test_the_shard_that_ends_in_zeros_is_named(tmp_path):
    shards = write_folder(tmp_path, qwen_weights())
    stop_download(shards[1], 1_000_000)
    with pytest.raises(CheckpointError, match=rf"the file is incomplete.*\nFile: {shards[1].name}"):
        load_model(str(shards[0]))


def test_a_sound_file_may_end_in_zeros(tmp_path):
    dead_rows = torch.ones(64, 3072).bfloat16().index_fill(0, torch.tensor([62, 63]), 0)
    last = {
        "proj_out.weight": dead_rows,
        "proj_out.bias": hole(64),
        "transformer_blocks.0.attn.to_add_out.weight": hole(3072, 3072),
        "proj_out.lora_B.weight": hole(64, 4),
        "__index_timestep_zero__": hole(0),
    }
    weights = {name: tensor for name, tensor in qwen_weights().items() if name not in last}
    file = write_file(tmp_path / "sound.safetensors", weights | last)
    stop_download(file, 1)
    assert torch.equal(read_checkpoint(file)[0]["proj_out.weight"], dead_rows)


@pytest.mark.parametrize("name", ["q4.safetensors", "q4.gguf.pt", "q4-1-of-2.sft"])
def test_a_renamed_gguf_file_is_told_its_loader(tmp_path, name):
    (tmp_path / name).write_bytes(b"GGUF\x03\x00\x00\x00" + bytes(64))
    with pytest.raises(
        CheckpointError, match=rf"it is a GGUF file.*Unet Loader \(GGUF\) of ComfyUI-GGUF.*\nFile: {name}"
    ):
        load_model(str(tmp_path / name))
