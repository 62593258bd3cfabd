"""A second copy of the pack, loaded by ComfyUI after something that the pack uses was taken out of it."""

import asyncio
import importlib
import json
import sys

import comfy.utils
import folder_paths
import nodes
import pytest
import torch

from qwen_fast.nodes.registry import NODES
from qwen_fast.tools.checkout import ROOT
from qwen_fast.tools.seeded import seeded_model

CONTEXT = 64
SAMPLING = {
    "seed": 1,
    "steps": 2,
    "cfg": 1.0,
    "sampler_name": "euler",
    "scheduler": "simple",
    "positive": [[torch.linspace(-1, 1, 9 * CONTEXT).view(1, 9, CONTEXT), {}]],
    "negative": [[torch.zeros(1, 6, CONTEXT), {}]],
    "latent_image": {"samples": torch.zeros(1, 16, 1, 4, 4)},
    "denoise": 1.0,
}


@pytest.fixture
def load_pack(tmp_path, monkeypatch):
    for table in ("NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS", "EXTENSION_WEB_DIRS", "LOADED_MODULE_DIRS"):
        monkeypatch.setattr(nodes, table, {})
    (tmp_path / "pack").symlink_to(ROOT)

    def load():
        assert asyncio.run(nodes.load_custom_node(str(tmp_path / "pack")))
        return nodes.NODE_CLASS_MAPPINGS

    return load


@pytest.fixture
def model():
    return seeded_model(1, heads=2, context_dim=CONTEXT)


@pytest.fixture
def without_wrappers(load_pack, monkeypatch):
    monkeypatch.setitem(sys.modules, "comfy.patcher_extension", None)
    return load_pack()


@torch.inference_mode()
def stock_latent(model):
    return nodes.KSampler().sample(model, **SAMPLING)[0]["samples"]


def test_without_the_v3_api_the_nodes_are_the_same_and_work(load_pack, monkeypatch, model):
    with monkeypatch.context() as old:
        old.setitem(sys.modules, "comfy_api.latest", None)
        loaded = load_pack()
    for node in NODES:
        info = node.GET_NODE_INFO_V1()
        twin = loaded[info["name"]]
        assert nodes.NODE_DISPLAY_NAME_MAPPINGS[info["name"]] == info["display_name"]
        shown = {kind: names for kind, names in info["input_order"].items() if kind != "hidden"}
        assert {kind: list(inputs) for kind, inputs in twin.INPUT_TYPES().items()} == shown
        assert (list(twin.RETURN_TYPES), twin.OUTPUT_NODE) == (info["output"], info["output_node"])

    def call(name, **inputs):
        with torch.inference_mode():
            return getattr(loaded[name](), loaded[name].FUNCTION)(**inputs)

    sampled = call("QwenFastSampler", model=call("QwenSpeedMode", model=model, mode="exact")[0], **SAMPLING)
    assert torch.equal(sampled["result"][0]["samples"], stock_latent(model))
    assert sampled["ui"]["qwen_fast"][0]["blocks"] == {"pack": 2, "stock": 0}
    assert loaded["QwenKernelStatus"].IS_CHANGED(model=None) != loaded["QwenKernelStatus"].IS_CHANGED(model=None)


def test_where_the_fast_path_does_not_import_stock_runs_and_the_status_says_why(without_wrappers, model):
    chosen = without_wrappers["QwenSpeedMode"].execute(model, "8bit", cuda_graphs=False)[0]
    with torch.inference_mode():
        sampled = without_wrappers["QwenFastSampler"].execute(chosen, **SAMPLING)
    assert torch.equal(sampled[0]["samples"], stock_latent(model))
    status = json.loads(sampled[1])
    assert (status["mode"], status["features"]["cuda_graph"]["state"]) == ("8bit", "off")
    assert status["features"]["text_qkv"]["state"] == "fallback"
    text = without_wrappers["QwenKernelStatus"].execute(chosen, after=sampled[0])[0]
    assert "comfy.patcher_extension" in text
    assert "Update" in text


def test_strict_and_the_comparison_are_then_errors(without_wrappers, model):
    with pytest.raises(RuntimeError, match=r"comfy\.patcher_extension.*strict"):
        without_wrappers["QwenSpeedMode"].execute(model, "fast", strict=True)
    with pytest.raises(RuntimeError, match=r"nothing to compare.*comfy\.patcher_extension"):
        without_wrappers["QwenSpeedCompare"].execute(model, None, **SAMPLING)


def test_the_loader_then_loads_as_stock_does(without_wrappers, model_file, monkeypatch):
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "diffusion_models", ([str(model_file.parent)], set()))
    loaded = without_wrappers["QwenFastLoader"].execute(model_file.name, "default")[0]
    assert loaded.cached_patcher_init[0].__module__ == "comfy.sd"


def test_the_diagnosis_names_what_is_missing(without_wrappers):
    package = without_wrappers["QwenFastLoader"].__module__.removesuffix(".nodes.loader")
    diagnosis = importlib.import_module(f"{package}.model_patch.diagnosis")
    assert "comfy.patcher_extension" in diagnosis.as_text(diagnosis.diagnose(probe=True))


def test_a_missing_loading_function_is_named(load_pack, monkeypatch):
    package = load_pack()["QwenFastLoader"].__module__.removesuffix(".nodes.loader")
    monkeypatch.delattr(comfy.utils, "convert_old_quants")
    diagnosis = importlib.import_module(f"{package}.model_patch.diagnosis")
    assert any("Load Diffusion Model" in note for note in diagnosis.diagnose(probe=False)["notes"])
