"""The API workflow in a real server: Qwen Fast Loader, Speed Mode, Fast Sampler, Kernel Status."""

import json
import uuid

import pytest
import torch
from comparing import assert_matches
from sparse_checkpoints import hole, qwen_weights, write_file, write_folder

from qwen_fast.api_workflows.client import PromptError
from qwen_fast.tools.seeded import write_lora_file
from qwen_fast.tools.server.workflow import Workflow

FEATURES = ("text_qkv", "norm_modulate", "qk_norm_rope", "residual_gate", "cuda_graph")
STEPS = 3
CFG_PASSES = 2


@pytest.fixture(scope="module")
def workflow(model_file, on_gpu):
    def build(mode=None, *, loader="QwenFastLoader", sampler="QwenFastSampler", switches=None, **sampling):
        flow = Workflow()
        model = flow.load(model_file.name, loader)
        if mode is not None:
            model = flow.speed_mode(model, mode, **(switches or {}))
        side = 256 if on_gpu else 32
        defaults = {"latent_image": flow.empty_latent(side, side), "steps": STEPS, "cfg": 2.5}
        positive = flow.conditioning("positive", tokens=16, seed=1, nonce=uuid.uuid4().hex)
        latent = flow.sample(model, sampler, positive=positive, **defaults | sampling)
        flow.sink(latent, save=True)
        if mode is not None or loader == "QwenFastLoader":
            flow.status(model, latent)
        return flow

    return build


def latent_of(result):
    return torch.load(result.outputs["sink"]["latent"][0]["path"])


@pytest.fixture(scope="module")
def stock(client, workflow):
    for _ in range(2):  # on Hopper, PyTorch gives a process's first attention call to another back end
        result = client.run(workflow(loader="UNETLoader", sampler="KSampler"))
    return latent_of(result)


@pytest.fixture(scope="module")
def fast(client, workflow):
    return client.run(workflow("fast"))


def test_speed_mode_works_between_stock_nodes(client, workflow, stock):
    result = client.run(workflow("exact", loader="UNETLoader", sampler="KSampler"))
    assert torch.equal(latent_of(result), stock)
    assert result.status("status")["blocks"]["pack"] > 0


@pytest.mark.parametrize(("mode", "tolerance"), [("off", 0), ("exact", 0), ("fast", 0.03), ("8bit", 0.02)])
def test_each_mode_keeps_its_promise(client, workflow, stock, mode, tolerance):
    result = client.run(workflow(mode))
    assert_matches(mode, latent_of(result), stock, tolerance)
    status = result.status("status")
    assert status["mode"] == mode
    assert (status["blocks"]["pack"] > 0) == (mode != "off")


def test_the_status_follows_the_contract(fast, on_gpu):
    status = fast.status("status")
    assert (status["schema"], status["mode"], status["model"]) == (1, "fast", "qwen_image")
    assert status["blocks"] == {"pack": STEPS * CFG_PASSES * (2 if on_gpu else 1), "stock": 0}
    assert status["device"]
    for name in ("blocks", "graphs", "features"):
        assert fast.status("sampler")[name] == status[name]
    assert json.dumps(fast.history, allow_nan=False)


@pytest.mark.parametrize("name", FEATURES)
def test_features_run_natively_on_a_card_and_say_why_not_elsewhere(fast, on_gpu, name):
    feature = fast.status("status")["features"][name]
    assert feature["state"] == ("active" if on_gpu else "fallback"), feature
    assert (feature["calls"] > 0) == on_gpu
    assert on_gpu or feature["reason"]


def test_steps_are_replayed_on_a_card(fast, on_gpu):
    graphs = fast.status("status")["graphs"]
    assert (graphs["captures"] > 0, graphs["replays"] > 0) == (on_gpu, on_gpu)


@pytest.mark.parametrize(
    ("switch", "feature"),
    [("fuse_text_qkv", "text_qkv"), ("native_kernels", "norm_modulate"), ("cuda_graphs", "cuda_graph")],
)
def test_a_switch_turns_its_feature_off(client, workflow, fast, switch, feature):
    result = client.run(workflow("fast", switches={switch: False}))
    reported = result.status("status")["features"][feature]
    assert reported["state"] == "off"
    assert reported["reason"]
    tolerance = 0 if switch == "cuda_graphs" else 0.03
    assert (latent_of(result) - latent_of(fast)).norm() <= tolerance * latent_of(fast).norm()


def test_the_loader_alone_gives_mode_fast(client, workflow, fast):
    result = client.run(workflow(sampler="KSampler"))
    assert result.status("status")["mode"] == "fast"
    assert torch.equal(latent_of(result), latent_of(fast))


def test_a_cached_sampler_still_reports(client, workflow):
    flow = workflow("fast", steps=1)
    first, again = client.run(flow), client.run(flow)
    assert "sampler" in again.cached
    assert "status" not in again.cached
    assert again.status("sampler") == first.status("sampler")


def test_progress_is_reported(fast):
    steps = [event["data"]["value"] for event in fast.events if event["type"] == "progress"]
    assert steps in ([1, 2, 3], [1, 3])  # ComfyUI drops an update that follows another within 100 ms


def test_a_cancelled_run_leaves_no_trace(client, workflow, stock):
    prompt = client.submit(workflow("exact", steps=5000))
    client.wait_for_event(prompt, "progress")
    client.interrupt()
    assert client.wait(prompt).interrupted
    result = client.run(workflow("exact"))
    assert "sampler" not in result.cached
    assert torch.equal(latent_of(result), stock)


@pytest.mark.parametrize("cache", [False, True])
def test_results_are_the_same_after_freeing(client, workflow, fast, cache):
    client.run(workflow("fast", steps=1))
    client.free(cache)
    result = client.run(workflow("fast"))
    assert ("loader" in result.cached) != cache
    assert torch.equal(latent_of(result), latent_of(fast))


def test_strict_makes_a_fallback_an_error(client, workflow, on_gpu):
    error = client.wait(client.submit(workflow("fast", switches={"strict": True}))).error
    assert error is None if on_gpu else "strict" in error.lower()


def test_the_server_outlives_bad_input(server, client, workflow, model_file, stock, tmp_path):
    with pytest.raises(PromptError, match="turbo"):
        client.run(workflow("turbo"))

    truncated = tmp_path / "truncated.safetensors"
    with model_file.open("rb") as whole:
        truncated.write_bytes(whole.read(2**20))
    lora = write_lora_file(tmp_path / "style.safetensors", blocks=1)
    causes = {
        truncated: "the file is incomplete",
        lora: "it is a LoRA",
        write_file(tmp_path / "decoder.safetensors", {"decoder.conv1.weight": hole(4, 4)}): "it is a VAE",
        write_file(tmp_path / "words.safetensors", {"model.embed_tokens.weight": hole(4, 4)}): "it is a text encoder",
        write_folder(tmp_path / "set", qwen_weights())[0]: "its set of 3 shards lacks diffusion_pytorch_model-00002",
    }
    for file, cause in causes.items():
        flow = workflow("fast")
        flow.load(server.add_model("diffusion_models", file))
        with pytest.raises(PromptError, match=f"^QwenFastLoader: ValueError: {cause}") as failure:
            client.run(flow)
        assert file.name in str(failure.value)

    assert torch.equal(latent_of(client.run(workflow("exact"))), stock)


def test_the_pack_registers_no_helper_nodes(client):
    nodes = client.get("/object_info")
    ours = {name for name, node in nodes.items() if node["python_module"].endswith("ComfyUI-Qwen-Fast")}
    assert ours >= {"QwenFastLoader", "QwenSpeedMode", "QwenFastSampler", "QwenKernelStatus"}
    assert all(name.startswith("Qwen") for name in ours)
