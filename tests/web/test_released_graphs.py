"""Released workflows open in the editor with every value in its place. It stores widgets' values by position."""

import pytest
from released_workflows import RELEASED, released


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_graph_exports_the_prompt_that_it_did(editor, client, name):
    """Inputs may have been added since. Of the 2.1 example, only the nodes that this ComfyUI has."""
    editor.load(released(name, "example_workflows"))
    exported, expected = editor.export()[1], released(name)
    assert exported.keys() == expected.keys()
    for key, node in expected.items():
        if client.get(f"/object_info/{node['class_type']}"):
            assert exported[key]["class_type"] == node["class_type"]
            assert {name: exported[key]["inputs"].get(name) for name in node["inputs"]} == node["inputs"]
        else:
            assert node["class_type"] in ("QwenImage21Cache", "TextEncodeQwenImage21")
    assert editor.pack_errors == []
