"""Locales and help pages keep step with the schemas and the panels."""

import json
import re
import subprocess
import sys

import pytest

from qwen_fast.model_patch.report import features
from qwen_fast.model_patch.settings import MODES, Settings
from qwen_fast.nodes.registry import NODES
from qwen_fast.nodes.sampler import QwenFastSampler
from qwen_fast.tools.checkout import ROOT


def read(name):
    return (ROOT / name).read_text(encoding="utf-8")


def shape(texts):
    return {key: shape(value) for key, value in texts.items()} if isinstance(texts, dict) else bool(texts)


@pytest.fixture(params=NODES, ids=lambda node: node.__name__)
def info(request):
    return request.param.GET_NODE_INFO_V1()


def test_the_english_locale_repeats_the_schema(info):
    inputs = info["input"]["required"] | info["input"].get("optional", {})
    outputs = enumerate(zip(info["output_name"], info["output_tooltips"], strict=True))
    assert json.loads(read("locales/en/nodeDefs.json"))[info["name"]] == {
        "display_name": info["display_name"],
        "description": info["description"],
        "inputs": {name: {"name": name, "tooltip": options["tooltip"]} for name, (_, options) in inputs.items()},
        "outputs": {str(slot): {"name": name, "tooltip": tooltip} for slot, (name, tooltip) in outputs},
    }


def test_each_node_has_help_in_both_languages(info):
    for language, page in (("en", f"{info['name']}.md"), ("zh", f"{info['name']}/zh.md")):
        name = json.loads(read(f"locales/{language}/nodeDefs.json"))[info["name"]]["display_name"]
        assert read(f"web/docs/{page}").startswith(f"# {name}\n")


def test_the_chinese_locale_is_complete():
    assert shape(json.loads(read("locales/zh/nodeDefs.json"))) == shape(json.loads(read("locales/en/nodeDefs.json")))
    used = {text for file in (ROOT / "web").glob("*.js") for text in re.findall(r'\bt\("([^"]+)"', read(file))}
    chinese = json.loads(read("locales/zh/main.json"))
    assert chinese["qwenFast"].keys() == used
    for english, translation in (chinese["qwenFast"] | chinese["qwenFastServer"]).items():
        assert set(re.findall(r"\{\w+\}", english)) == set(re.findall(r"\{\w+\}", translation))


def test_every_feature_has_a_label_and_the_switches_reasons_are_translated():
    assert features.LABELS.keys() >= {*features.CORE, *features.TRITON, *features.SHOWN_WHEN_OFF}
    settings = [Settings(mode, on, on, on, attention_8bit=True) for mode in MODES for on in (True, False)]
    reasons = {reason for each in settings for reason in features.left_out(each).values()}
    assert json.loads(read("locales/zh/main.json"))["qwenFastServer"].keys() >= {*features.LABELS.values(), *reasons}


def test_the_default_cfg_is_one_that_its_tooltip_recommends():
    options = QwenFastSampler.GET_NODE_INFO_V1()["input"]["required"]["cfg"][1]
    least, most = map(float, re.search(r"from ([\d.]+) to (\d+)", options["tooltip"]).groups())
    assert least <= options["default"] <= most


def test_the_status_help_names_a_command_that_a_clone_has():
    pages = (read(f"web/docs/QwenKernelStatus{end}") for end in (".md", "/zh.md"))
    (command,) = {re.search(r"^python (.*)", page, re.M)[1] for page in pages}
    done = subprocess.run([sys.executable, *command.split(), "--help"], cwd=ROOT, capture_output=True, check=True)
    assert b"--no-probe" in done.stdout
