"""The pack in the real frontend."""

import json

import pytest

from qwen_fast.tools.checkout import ROOT
from qwen_fast.tools.server import examples

EXAMPLES = sorted(file.stem for file in (ROOT / "example_workflows").glob("*.json"))
CONTRAST = """element => {
    const pen = new OffscreenCanvas(1, 1).getContext("2d");
    const luminance = (...layers) => {
        for (const colour of layers) { pen.fillStyle = colour; pen.fillRect(0, 0, 1, 1); }
        const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map(level => (level / 255) ** 2.2);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const paper = getComputedStyle(element).backgroundColor;
    return Math.min(...[...element.querySelectorAll("*")].map(part => {
        const ratio = luminance(paper, getComputedStyle(part).color) / luminance(paper);
        return Math.max(ratio, 1 / ratio);
    }));
}"""


def saved(name):
    return json.loads((ROOT / "example_workflows" / f"{name}.json").read_text(encoding="utf-8"))


def last_outputs(client):
    (entry,) = client.get("/history?max_items=1").values()
    return entry["outputs"]


@pytest.fixture(autouse=True)
def no_errors_from_the_pack(editor):
    yield
    assert editor.pack_errors == []


class TestAnExampleFromTheTemplateBrowser:
    @pytest.fixture(scope="class")
    @staticmethod
    def status(editor, client):
        editor.open_template(examples.LIGHTNING)
        editor.shrink()
        editor.look_at("QwenKernelStatus")
        assert editor.run() == "success"
        return last_outputs(client)[examples.node_id(examples.load(examples.LIGHTNING), "QwenKernelStatus")][
            "qwen_fast"
        ][0]

    @pytest.mark.parametrize(("vue", "theme"), [(True, "dark"), (True, "light"), (False, "light"), (False, "dark")])
    def test_the_status_can_be_read(self, editor, status, vue, theme):
        editor.set_setting("Comfy.VueNodes.Enabled", vue)
        editor.set_setting("Comfy.ColorPalette", theme)
        editor.page.locator(".lg-node .qf-features" if vue else ".dom-widget .qf-features").wait_for()
        table = editor.panel()
        assert table.get_attribute("data-state") == "current"
        text = " ".join(table.inner_text().split())
        assert f"{status['blocks']['pack']} fast blocks, 0 stock · {status['graphs']['replays']} replays" in text
        for name, feature in status["features"].items():
            assert f"{name} {feature['state']}" in text
            assert feature.get("reason", "") in text
        assert table.evaluate(CONTRAST) >= 4.5
        assert table.evaluate("e => e.scrollWidth <= e.clientWidth")
        assert editor.panel(one_line=True).inner_text().startswith("fast · ")

    def test_the_status_is_neither_saved_nor_sent(self, editor, status):
        workflow, prompt = editor.export()
        assert "qwen_fast_report" not in json.dumps([workflow, prompt])
        values = {node["type"]: node.get("widgets_values") for node in workflow["nodes"]}
        assert not values["QwenKernelStatus"]
        assert len(values["QwenFastSampler"]) == 7

    def test_the_table_is_translated_and_survives_a_reload_as_an_earlier_one(self, editor, status):
        for language, title in (("zh", "模式 fast"), ("en", "Mode fast")):
            editor.set_setting("Comfy.Locale", language)  # the frontend then loads the workflow again
            editor.panel().get_by_text(title).wait_for()
            assert editor.panel().get_attribute("data-state") == "earlier"

    def test_markup_is_shown_as_text_and_a_long_report_fits(self, editor, status):
        markup = "<img src=x.png><b>bold</b>.safetensors"
        feature = {"state": "fallback", "calls": 0, "reason": markup, "fix": markup}
        self.report(editor, status | {"device": markup, "features": {markup: feature}, "notes": [markup] * 21})
        assert editor.panel().inner_text().count(markup) == 25
        assert editor.panel().locator("img").count() == 0
        editor.page.wait_for_function("e => e.scrollHeight <= e.clientHeight + 1", arg=editor.panel().element_handle())

    def test_a_failed_prompt_marks_the_status_as_old_until_the_next_run(self, editor, status, on_gpu):
        if on_gpu:
            pytest.skip("strict fails only where something falls back")
        editor.set_widget("QwenSpeedMode", "strict", True)
        assert editor.run() == "error"
        assert all("Earlier prompt" in editor.panel(one_line).inner_text() for one_line in (False, True))
        editor.page.keyboard.press("Escape")
        editor.set_widget("QwenSpeedMode", "mode", "off")
        editor.set_widget("QwenFastSampler", "steps", 1)
        assert editor.run() == "success"
        assert editor.panel().inner_text().startswith("Mode off")
        assert editor.panel(one_line=True).inner_text().startswith("off · ")

    @staticmethod
    def report(editor, status):
        script = "status => app.graph.findNodesByType('QwenKernelStatus')[0].onExecuted({ qwen_fast: [status] })"
        editor.page.evaluate(script, status)


def test_the_comparison_shows_its_table(editor, client):
    editor.load(saved("qwen_fast_compare_modes"))
    editor.shrink()
    editor.look_at("QwenSpeedCompare")
    for name, value in {"steps": 1, "try_fast": False, "try_8bit": False}.items():
        editor.set_widget("QwenSpeedCompare", name, value)
    assert editor.run() == "success"
    editor.page.locator(".qf-figures").wait_for()
    stock, exact = (row.split("\t") for row in editor.page.locator(".qf-figures tbody tr").all_inner_texts())
    assert (stock[0], exact[0], exact[-1]) == ("stock", "exact", "identical")
    assert any("images" in output for output in last_outputs(client).values())


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_api_workflow_is_what_the_frontend_exports(editor, client, name):
    """Of the 2.1 example, only the nodes that this ComfyUI has."""
    expected = {
        key: node for key, node in examples.load(name).items() if client.get(f"/object_info/{node['class_type']}")
    }
    assert "2_1" in name or expected == examples.load(name)
    editor.load(saved(name))
    exported = editor.export()[1]
    assert exported.keys() == examples.load(name).keys()
    for key, node in expected.items():
        assert (exported[key]["class_type"], exported[key]["inputs"]) == (node["class_type"], node["inputs"])
