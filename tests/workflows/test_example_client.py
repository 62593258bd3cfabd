"""The client example and the status route, as an API user meets them."""

import json
import runpy
import signal
import subprocess
import sys

import pytest
from PIL import Image

from qwen_fast.tools.checkout import ROOT
from qwen_fast.tools.server import examples
from qwen_fast.tools.server.client import PromptError
from qwen_fast.tools.server.workflow import Workflow

CLIENT = [sys.executable, ROOT / "api_workflows" / "client.py"]
ECHO = {"echo": {"class_type": "PreviewAny", "inputs": {"source": "千问"}}}


@pytest.fixture
def workflow(example_files):
    small = examples.with_inputs(examples.load(examples.LIGHTNING), "EmptySD3LatentImage", width=32, height=32)
    return examples.without_encoder(small)


@pytest.fixture
def submit(server, client, tmp_path):
    def run(workflow, *options, encoding="utf-8"):
        file = tmp_path / "workflow.json"
        file.write_text(json.dumps(workflow, ensure_ascii=False), encoding=encoding)
        command = [*CLIENT, file, "--server", server.url, *options]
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
    assert (examples.inputs_of(sent, "QwenFastSampler")["seed"], sent["text"]["inputs"]["value"]) == (41, "A fox")


def test_the_client_says_why_a_workflow_was_refused(submit, workflow, client):
    done = submit(examples.with_inputs(workflow, "VAELoader", vae_name="absent.safetensors"))
    assert done.returncode == 1
    assert "absent.safetensors" in done.stderr
    assert "Traceback" not in done.stderr
    client.run(
        {"wait": {"class_type": "PreviewAny", "inputs": {"source": "done"}}}
    )  # waits for the valid part, which ComfyUI runs


@pytest.mark.parametrize(
    ("class_type", "name"),
    [
        ("KSampler", "seed"),
        ("QwenSpeedCompare", "seed"),
        ("KSamplerAdvanced", "noise_seed"),
        ("SamplerCustom", "noise_seed"),
        ("RandomNoise", "noise_seed"),
    ],
)
def test_the_seed_reaches_each_kind_of_sampler(client, class_type, name):
    inputs = dict.fromkeys(client.get(f"/object_info/{class_type}")[class_type]["input"]["required"], 0)
    flow = Workflow()
    flow.add("choice", "KSamplerSelect", sampler_name="euler")
    flow.conditioning("text", tokens=6, seed=3)
    flow.add("sampler", class_type, **inputs)
    runpy.run_path(str(CLIENT[1]))["set_seed"](flow, 41)
    assert flow["sampler"]["inputs"] == inputs | {name: 41}
    assert flow["text"]["inputs"]["seed"] == 3


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_client_takes_what_windows_writes_and_a_bare_address(submit, server, encoding):
    done = submit(ECHO, "--server", server.url.removeprefix("http://") + "/", encoding=encoding)
    assert done.returncode == 0, done.stderr
    assert "千问" in done.stdout


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ({"nodes": [], "links": [], "version": 0.4}, [], "Export (API)"),
        ([], [], "API format"),
        (ECHO, ["--prompt", "A fox"], 'title "Prompt"'),
        (ECHO, ["--seed", "1"], "--seed needs a sampler"),
        (ECHO, ["--server", "127.0.0.1:port"], "not a valid address"),
    ],
)
def test_the_client_names_bad_input_in_one_line(submit, content, options, cause):
    done = submit(content, *options)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, cause in line) == (1, True), line


@pytest.fixture
def waiting(server, client, workflow, tmp_path):
    """The client's process and its prompt's id, queued behind a long run."""
    (tmp_path / "echo.json").write_text(json.dumps(ECHO))
    ahead = client.submit(examples.with_inputs(workflow, "QwenFastSampler", steps=5000))
    command = [*CLIENT, tmp_path / "echo.json", "--server", server.url]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it as ignored
    ) as process:
        try:
            yield process, process.stdout.readline().split()[-1]
        finally:
            process.kill()
            client.post("/queue", {"delete": [entry[1] for entry in client.get("/queue")["queue_pending"]]})
            client.wait_for_event(ahead, "progress")
            client.interrupt()
            client.wait(ahead)


def test_the_client_stops_when_its_prompt_is_removed_from_the_queue(waiting, client):
    process, prompt_id = waiting
    client.post("/queue", {"delete": [prompt_id]})
    assert process.wait(60) == 1
    assert "removed from ComfyUI's queue" in process.stderr.read()


def test_ctrl_c_stops_the_client_without_a_traceback(waiting):
    process, _ = waiting
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    assert process.stderr.read() == "Stopped. A prompt that was queued stays on the server.\n"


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
