"""Qwen Speed Compare on the real server."""

import pytest

from qwen_fast.tools.server import examples


@pytest.mark.usefixtures("example_files")
def test_a_second_run_of_the_same_prompt_measures_again(client):
    workflow = examples.with_inputs(examples.load(examples.COMPARISON), "EmptySD3LatentImage", width=16, height=16)
    workflow = examples.with_inputs(workflow, "QwenSpeedCompare", steps=1, runs=1, try_fast=False, try_8bit=False)
    workflow = examples.without_encoder(examples.without_lora(workflow))
    first, second = client.run(workflow), client.run(workflow)
    assert examples.node_id(workflow, "QwenFastLoader") in second.cached
    assert examples.node_id(workflow, "QwenSpeedCompare") not in second.cached
    save = examples.node_id(workflow, "SaveImage")
    assert first.outputs[save]["images"] != second.outputs[save]["images"]
