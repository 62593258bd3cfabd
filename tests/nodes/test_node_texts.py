"""Locales and help pages keep step with the schemas and the panels."""

import json
import re

import pytest

from qwen_fast.nodes.registry import NODES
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
    translated = json.loads(read("locales/zh/main.json"))["qwenFast"]
    assert translated.keys() == used
    for english, chinese in translated.items():
        assert set(re.findall(r"\{\w+\}", english)) == set(re.findall(r"\{\w+\}", chinese))
