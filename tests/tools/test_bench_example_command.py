"""`qwen-fast bench-example` at a small size, and the text encoder that it writes at full size."""

import argparse
import json

import comfy.ops
import comfy.sd
import comfy.text_encoders.llama
import comfy.utils
import pytest
import torch
from PIL import Image

from qwen_fast.tools import cli
from qwen_fast.tools.bench.card import Card
from qwen_fast.tools.bench_example import cases, table
from qwen_fast.tools.bench_example.session import Session, Timing
from qwen_fast.tools.seeded.text_encoder import encoder_layout
from qwen_fast.tools.server import examples


@pytest.fixture
def _a_short_comparison(monkeypatch):
    """The example's own takes 64 steps in all."""
    load = examples.load
    short = examples.with_inputs(load(examples.COMPARISON), "QwenSpeedCompare", steps=1, runs=1)
    monkeypatch.setattr(examples, "load", lambda name: short if name == examples.COMPARISON else load(name))


@pytest.mark.usefixtures("_a_short_comparison")
def test_the_example_is_timed_beside_stock(tmp_path, capsys):
    small = ["--blocks", "1", "--size", "32", "--prompts", "1", "--no-encoder", "--compare"]
    assert cli.main(["bench-example", *small, "--output", str(tmp_path)]) == 0
    runs = json.loads((tmp_path / "example.json").read_text())["runs"]
    assert {name: len(timed["seconds"]) for name, timed in runs.items()} == {"example": 2, "stock": 2}
    assert [status["blocks"]["pack"] for status in runs["example"]["statuses"]] == [4, 4]
    assert "without the text encoder" in capsys.readouterr().out
    assert (tmp_path / "comparison.jpg").is_file()
    with Image.open(tmp_path / "stock.png") as picture:
        assert not any(node["class_type"].startswith("Qwen") for node in json.loads(picture.text["prompt"]).values())


def test_the_table_has_each_contender_s_stages(server, example_files):
    example = examples.with_inputs(examples.load(examples.LIGHTNING), "EmptySD3LatentImage", width=16, height=16)
    example = examples.with_inputs(example, "QwenFastSampler", steps=1)
    options = argparse.Namespace(also=[], cases=["lora", "encoder"], vram=[], prompts=1, no_encoder=True)
    rows, earlier = {}, [Timing(0, 0, seconds, 0) for seconds in (1000, 2000)]
    for contender, _ in table.jobs(options):
        for name, figure in table.rows(Session(server, example, contender, encoder=False), Card(), options, earlier):
            rows.setdefault(name, {})[contender] = figure
    for contender in ("fast", "stock"):
        assert rows["first prompt, s"][contender] == 1000
        assert rows["whole card: sampler, s"][contender] > 0
    assert set(rows["60 tokens: encoder, s"]) == {"fast", "stock"}
    assert set(rows["no LoRA: sampler, s"]) == {"fast"}
    assert "x)" in table.as_text(rows)


@pytest.mark.parametrize("edit", [False, True])
def test_a_new_prompt_changes_only_the_positive_text(edit):
    example = examples.load(examples.LIGHTNING)
    example = cases.edit_job(example, 0) if edit else example
    changed = examples.with_prompt(example, "A fox")
    assert [node["_meta"]["title"] for key, node in changed.items() if node != example[key]] == ["Prompt"]


def test_comfyui_detects_the_seeded_encoder_and_misses_no_weight():
    stored = {name: torch.empty(shape, dtype=dtype, device="meta") for name, (shape, dtype) in encoder_layout().items()}
    weights, _ = comfy.utils.convert_old_quants(stored)
    assert comfy.sd.detect_te_model(weights) == comfy.sd.TEModel.QWEN25_7B
    found = comfy.sd.llama_detect([weights])
    operations = comfy.ops.mixed_precision_ops(found["llama_quantization_metadata"], found["dtype_llama"])
    encoder = comfy.text_encoders.llama.Qwen25_7BVLI({}, found["dtype_llama"], "meta", operations)
    assert encoder.load_state_dict(weights, strict=False, assign=True) == ([], [])
    assert all(layer.weight is not None for layer in encoder.modules() if isinstance(layer, operations.Linear))
