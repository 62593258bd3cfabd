"""Splitting merged Q/K/V: order, scales, and memory."""

import gc
import importlib
import json
from pathlib import Path

import comfy.memory_management
import comfy.ops
import comfy_aimdo.control
import pytest
import torch
from comfy.quant_ops import QUANT_ALGOS, QuantizedTensor
from sparse_checkpoints import (
    ATTENTION,
    MERGED,
    TEXT_QKV,
    hole,
    quant_entry,
    qwen_weights,
    raw_bytes,
    with_merged_text_qkv,
    write_file,
)

from qwen_fast.model_patch.loading import files
from qwen_fast.model_patch.loading.errors import CheckpointError
from qwen_fast.model_patch.loading.model import read_checkpoint
from qwen_fast.model_patch.loading.qkv import split_merged

FILE = Path("merged.safetensors")


def split(**parameters):
    return split_merged(FILE, {f"{MERGED}.{name}": tensor for name, tensor in parameters.items()})


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def dequantized(weights, layer, rows, columns):
    """The weight that ComfyUI makes of a layer's entries."""
    linear = comfy.ops.mixed_precision_ops({}, torch.float32).Linear(columns, rows, bias=False, device="cpu")
    linear.load_state_dict({name.removeprefix(f"{layer}."): t for name, t in weights.items() if name.startswith(layer)})
    return linear.weight.dequantize()


@pytest.fixture
def dynamic_vram_reader(monkeypatch):
    """ComfyUI reads files as under dynamic VRAM. That part of comfy-aimdo needs no GPU."""
    if not comfy_aimdo.control.init():
        pytest.skip("comfy-aimdo does not load here")
    importlib.reload(importlib.import_module("comfy_aimdo.model_mmap"))  # It binds to the library on import.
    monkeypatch.setattr(comfy.memory_management, "aimdo_enabled", True)


@pytest.mark.parametrize(
    ("merged", "parts"), [(MERGED, TEXT_QKV), (f"{ATTENTION}.to_qkv", [f"{ATTENTION}.to_{name}" for name in "qkv"])]
)
def test_rows_are_q_then_k_then_v_and_are_not_copied(merged, parts):
    stored = {f"{merged}.weight": random(12, 4), f"{merged}.bias": random(12)}
    result = split_merged(FILE, stored)
    assert len(result) == 6
    for parameter in ("weight", "bias"):
        for part, rows in zip(parts, stored[f"{merged}.{parameter}"].split(4), strict=True):
            assert torch.equal(result[f"{part}.{parameter}"], rows)
            assert result[f"{part}.{parameter}"].data_ptr() == rows.data_ptr()


def test_separate_layers_win_over_a_merged_copy():
    separate = {f"{layer}.weight": random(4, 4) for layer in TEXT_QKV}
    torch.testing.assert_close(split_merged(FILE, separate | {f"{MERGED}.weight": torch.zeros(12, 4)}), separate)


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        ({"format": "float8_e4m3fn"}, {"scale": "recalculate"}),
        ({"format": "float8_e5m2"}, {"scale": "recalculate"}),
        ({"format": "int8_tensorwise"}, {}),
        ({"format": "int8_tensorwise", "convrot": True}, {"per_channel": True, "convrot": True}),
        ({"format": "convrot_w4a4"}, {}),
        ({"format": "nvfp4"}, {}),
        ({"format": "mxfp8"}, {}),
    ],
    ids=["e4m3", "e5m2", "int8", "int8-convrot", "w4a4", "nvfp4", "mxfp8"],
)
def test_quantised_parts_equal_the_merged_layers_rows(layer, options):
    weight = random(768, 512) * torch.logspace(-1, 1, 768)[:, None]
    quantized = QuantizedTensor.from_float(weight, QUANT_ALGOS[layer["format"]]["comfy_tensor_layout"], **options)
    stored = quantized.state_dict(f"{MERGED}.weight") | {f"{MERGED}.comfy_quant": quant_entry(**layer)}
    result = split_merged(FILE, stored)
    parts = [dequantized(result, part, 256, 512) for part in TEXT_QKV]
    assert torch.equal(torch.cat(parts), dequantized(stored, MERGED, 768, 512))
    assert (torch.cat(parts) - weight).norm() < 0.3 * weight.norm()


def test_input_scales_go_whole_to_each_part():
    scales = {"input_scale": torch.tensor(0.5), "pre_quant_scale": random(12)}
    result = split(weight=random(12, 12), **scales)
    for part in TEXT_QKV:
        torch.testing.assert_close({name: result[f"{part}.{name}"] for name in scales}, scales)


def test_so_does_a_codebook():
    codebook = random(16)
    result = split(weight=random(12, 12), weight_codebook=codebook)
    assert all(torch.equal(result[f"{part}.weight_codebook"], codebook) for part in TEXT_QKV)


def test_three_scales_are_one_for_each_part():
    result = split(weight=random(12, 4), weight_scale=torch.tensor([1.0, 2.0, 3.0]))
    assert [result[f"{part}.weight_scale"].tolist() for part in TEXT_QKV] == [1.0, 2.0, 3.0]


@pytest.mark.parametrize(
    "parameters",
    [
        {"weight": random(10, 4)},
        {"weight": random(12, 4), "weight_scale": random(6)},
        {"weight": random(12, 4), "weight_scale": torch.zeros(12, 4, dtype=torch.uint8)},
    ],
    ids=["rows", "scales", "scale-tiles"],
)
def test_what_cannot_be_split_is_refused(parameters):
    with pytest.raises(CheckpointError, match=r"to_added_qkv.*cannot be split.*\nFile: merged\.safetensors"):
        split(**parameters)


@pytest.mark.parametrize("form", ["metadata", "old"])
def test_a_format_declared_outside_the_layer_follows_the_split(tmp_path, form):
    scale = {"weight_scale" if form == "metadata" else "scale_weight": torch.tensor(0.25)}
    stored = with_merged_text_qkv(qwen_weights(), weight=hole(9216, 3072, dtype=torch.float8_e4m3fn), **scale)
    metadata = {"_quantization_metadata": json.dumps({"layers": {MERGED: {"format": "float8_e4m3fn"}}})}
    if form == "old":
        stored, metadata = stored | {"scaled_fp8": hole(0, dtype=torch.float8_e4m3fn)}, None
    weights, metadata, _ = read_checkpoint(write_file(tmp_path / FILE, stored, metadata))
    assert not metadata
    assert not any("to_added_qkv" in name for name in weights)
    for part in TEXT_QKV:
        assert json.loads(raw_bytes(weights[f"{part}.comfy_quant"])) == {"format": "float8_e4m3fn"}
        assert weights[f"{part}.weight_scale"] == 0.25


@pytest.mark.usefixtures("dynamic_vram_reader")
def test_under_dynamic_vram_each_part_keeps_its_own_file_range(tmp_path):
    weight = random(12, 8).bfloat16()
    file = write_file(tmp_path / FILE, {f"{MERGED}.bias": random(12), f"{MERGED}.weight": weight})
    result = split_merged(file, files.read([file])[0])
    parts = [torch.nn.Parameter(result[f"{layer}.weight"], requires_grad=False) for layer in TEXT_QKV]
    del result
    gc.collect()  # The parts alone must keep the file mapped.
    for part, rows in zip(parts, weight.chunk(3), strict=True):
        note = part.untyped_storage()._comfy_tensor_file_slice
        assert file.read_bytes()[note.offset : note.offset + note.size] == raw_bytes(rows)
        assert part.storage_offset() == 0
        assert part.untyped_storage()._comfy_tensor_mmap_refs
        assert torch.equal(part, rows)
