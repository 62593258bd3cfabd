"""The client example and the status route, as an API user meets them."""

import json
import subprocess
import sys

import pytest
from PIL import Image

from qwen_fast.tools.checkout import ROOT
from qwen_fast.tools.server import examples
from qwen_fast.tools.server.client import PromptError


@pytest.fixture
def workflow(example_files):
    small = examples.with_inputs(examples.load(examples.LIGHTNING), "EmptySD3LatentImage", width=32, height=32)
    return examples.without_encoder(small)


@pytest.fixture
def submit(server, client, tmp_path):
    def run(workflow, *options):
        file = tmp_path / "workflow.json"
        file.write_text(json.dumps(workflow))
        command = [sys.executable, ROOT / "api_workflows" / "client.py", file, "--server", server.url, *options]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)

    return run


def test_the_client_follows_progress_saves_the_image_and_prints_the_status(submit, workflow, client, tmp_path):
    workflow["text"] = {"class_type": "PrimitiveString", "inputs": {"value": ""}, "_meta": {"title": "Prompt"}}
    done = submit(workflow, "--seed", "41", "--prompt", "A fox")
    assert done.returncode == 0, done.stderr
    assert "step 4 of 4" in done.stdout
    assert "Mode fast" in done.stdout
    (file,) = (tmp_path / "output").iterdir()
    with Image.open(file) as image:
        assert image.size == (32, 32)
        sent = json.loads(image.text["prompt"])
    assert (examples.inputs_of(sent, "QwenFastSampler")["seed"], sent["text"]["inputs"]["prompt"]) == (41, "A fox")


def test_the_client_says_why_a_workflow_was_refused(submit, workflow, client):
    done = submit(examples.with_inputs(workflow, "VAELoader", vae_name="absent.safetensors"))
    assert done.returncode == 1
    assert "absent.safetensors" in done.stderr
    assert "Traceback" not in done.stderr
    client.run(
        {"wait": {"class_type": "PreviewAny", "inputs": {"source": "done"}}}
    )  # waits for the valid part, which ComfyUI runs


def test_the_status_route_answers_during_a_run_and_only_reads(client, workflow, on_gpu):
    prompt = client.submit(examples.with_inputs(workflow, "QwenFastSampler", steps=5000))
    try:
        client.wait_for_event(prompt, "progress")
        found = client.get("/qwen_fast/status")
        assert client.get("/api/qwen_fast/status") == found
    finally:
        client.interrupt()
    assert client.wait(prompt).interrupted
    assert not found["probed"]
    assert found["features"]["text_qkv"]["state"] == ("active" if on_gpu else "fallback")
    assert found["versions"]["torch"] in found["text"]
    with pytest.raises(PromptError, match="405"):
        client.post("/qwen_fast/status", {})
