"""The setting QwenFast.Mode, in a real server."""

import itertools
import json
import urllib.request

import pytest
from PIL import Image

from qwen_fast.api_workflows.client import PromptError
from qwen_fast.tools.server import Server
from qwen_fast.tools.server.workflow import Workflow

SEEDS = itertools.count()


class Flow(Workflow):
    """Stock nodes from a picture and a text to a saved picture."""

    def __init__(self, model="qwen_image", clip_type="qwen_image"):
        self.model = self.load(model, "UNETLoader")
        self.clip = self.add("clip", "CLIPLoader", clip_name="encoder", type=clip_type)
        self.vae = self.add("vae", "VAELoader", vae_name="vae")
        self.text = self.add("text", "CLIPTextEncode", clip=self.clip, text="A red fox")
        self.start = self.add("encode", "VAEEncode", pixels=self.add("load", "LoadImage", image="fox"), vae=self.vae)

    def sampled(self, model, node="sampler", **inputs):
        defaults = {"positive": self.text, "negative": self.text, "latent_image": self.start, "steps": 2}
        return self.sample(model, "KSampler", node, **defaults | {"seed": next(SEEDS), "denoise": 0.8} | inputs)

    def saved(self, latent):
        self.sink(latent)
        picture = self.add("decode", "VAEDecode", samples=latent, vae=self.vae)
        self.add("save", "SaveImage", images=picture, filename_prefix="switch")
        return self

    def inspected(self, **inputs):
        self.add("inspect", "Inspect", **{"model": self.model, "clip": self.clip, "vae": self.vae} | inputs)
        return self


@pytest.fixture
def client(narrow_server):
    yield narrow_server.client
    narrow_server.client.post("/settings/QwenFast.Mode", "off")


@pytest.fixture
def run(client):
    def in_mode(mode, flow):
        client.post("/settings/QwenFast.Mode", mode)
        return client.run(flow)

    return in_mode


def statuses(result):
    """By sampler."""
    return {status["node"]: status for output in result.outputs.values() for status in output.get("qwen_fast", ())}


def bits(result):
    return result.outputs["sink"]["latent"][0]["sha256"]


@pytest.fixture
def prompt_of(client):
    """As it ran."""
    return lambda result: client.get(f"/api/jobs/{result.history['prompt'][1]}")["workflow"]["prompt"]


def assert_exact_on_our_block(run, flow, samplers=("sampler",)):
    stock, ours = run("off", flow), run("exact", flow)
    assert bits(ours) == bits(stock)
    assert (statuses(stock), tuple(statuses(ours))) == ({}, samplers)
    for status in statuses(ours).values():
        assert (status["mode"], status["blocks"]) == ("exact", {"pack": 2, "stock": 0})
    return ours


@pytest.fixture(scope="module", autouse=True)
def warm(narrow_server):
    """On Hopper, PyTorch gives a process's first attention call to another back end."""
    flow = Flow()
    narrow_server.client.run(flow.saved(flow.sampled(flow.model)))


def test_it_holds_from_the_next_prompt_on_and_reports_once_also_when_cached(run, prompt_of, narrow_server):
    flow = Flow()
    flow.saved(flow.sampled(flow.model))
    logged = narrow_server.log_text().count("by the setting QwenFast.Mode")
    first = assert_exact_on_our_block(run, flow)
    assert narrow_server.log_text().count("by the setting QwenFast.Mode") == logged + 1
    assert (
        f"mode exact, by the setting QwenFast.Mode. {statuses(first)['sampler']['summary']}" in narrow_server.log_text()
    )
    assert {"text_encoder", "vae"} <= first.status("save")["features"].keys()
    again = run("exact", flow)
    assert (set(again.cached), statuses(again)) == (set(prompt_of(again)), statuses(first))
    off = run("off", flow)
    assert (prompt_of(off), statuses(off)) == (flow, {})


def test_clients_and_saved_pictures_see_the_prompt_that_was_sent(client, run, narrow_server):
    flow = Flow()
    flow.saved(flow.sampled(flow.model))
    del flow["sink"]
    for prefix in ("anew", "with all else cached"):
        flow["save"]["inputs"]["filename_prefix"] = prefix
        result = run("fast", flow)
        prompt_id, (file,) = result.history["prompt"][1], result.outputs["save"]["images"]
        assert json.loads(Image.open(narrow_server.output / file["filename"]).info["prompt"]) == flow
        assert (result.history["prompt"][2], list(result.outputs["save"])) == (flow, ["images", "qwen_fast"])
        told = [event["data"] for event in result.events if event["type"] == "executed"]
        assert [each["node"] for each in told if each["output"]] == list(result.outputs) == ["save"]
        assert client.get("/api/history?max_items=1") == {prompt_id: result.history}
        assert client.get(f"/api/jobs/{prompt_id}")["outputs_count"] == 1


def test_a_list_of_models_repeats_only_the_nodes_that_take_it(run):
    flow = Flow()
    flow.saved(flow.sampled(flow.add("models", "TwoModels")))
    stock, ours = run("off", flow), run("exact", flow)
    assert ours.outputs["sink"]["latent"] == stock.outputs["sink"]["latent"]
    assert [status["mode"] for status in ours.outputs["save"]["qwen_fast"]] == ["exact"] * 2
    flow.add("count", "CountedLatents", latents=flow.start, behind=["sampler", 0])
    assert run("exact", flow).outputs["count"]["count"] == [1]


def test_a_prompt_with_inserted_nodes_follows_the_setting_as_it_is_now(run, prompt_of):
    flow = Flow()
    switched = prompt_of(run("fast", flow.saved(flow.sampled(flow.model))))
    assert prompt_of(run("off", switched)) == flow != switched
    assert prompt_of(run("fast", switched)) == switched


@pytest.mark.parametrize(("mode", "precision"), [("exact", "exact"), ("fast", "fast"), ("8bit", "fast")])
def test_the_encoder_and_the_vae_follow_the_mode(run, mode, precision):
    assert run(mode, Flow().inspected()).outputs["inspect"]["modes"] == [mode, precision, precision]


def test_our_own_nodes_win_also_through_others(run):
    flow = Flow()
    ours = {
        "model": flow.speed_mode(flow.model, "off"),
        "clip": flow.add("our clip", "QwenFastTextEncoder", clip=flow.clip, precision="exact"),
        "vae": flow.add("our vae", "QwenFastVAE", vae=flow.vae, precision="exact"),
    }
    passed = {
        name: flow.add(f"via {name}", "ComfySwitchNode", switch=True, on_true=link, on_false=link)
        for name, link in ours.items()
    }
    assert run("fast", flow.inspected(**passed)).outputs["inspect"]["modes"] == ["off", "exact", "exact"]


def test_another_model_keeps_its_encoder_its_vae_and_its_cache(run):
    flow = Flow("another family", "hunyuan_image")
    flow.inspected().saved(flow.sampled(flow.model))
    stock, first = run("off", flow), run("fast", flow)
    assert first.outputs["inspect"]["modes"] == [None, None, None]
    assert (bits(first), first.outputs.keys()) == (bits(stock), stock.outputs.keys())
    flow.saved(flow.sampled(flow.lora(flow.model, "style")))
    assert {"text", "encode"} <= set(run("fast", flow).cached)


def test_a_prompt_with_no_model_is_left_as_it_is(run, prompt_of):
    flow = Flow()
    flow.saved(flow.start)
    assert prompt_of(run("fast", flow)) == flow


def test_compare_s_stock_is_stock(run, prompt_of):
    flow = Flow()
    flow.sampled(flow.model)
    flow["sampler"]["class_type"] = "QwenSpeedCompare"
    flow["sampler"]["inputs"] |= {"vae": flow.vae, "runs": 1, "try_fast": False, "try_8bit": False}
    assert prompt_of(run("fast", flow)) == flow


def test_a_lazy_switch_still_runs_one_branch_and_speed_mode_in_the_other_is_no_obstacle(run):
    flow = Flow()
    unused = flow.speed_mode(flow.lora(flow.model, "unused"), "8bit")
    flow.saved(flow.sampled(flow.add("if", "ComfySwitchNode", switch=False, on_true=unused, on_false=flow.model)))
    result = assert_exact_on_our_block(run, flow)
    ran = {event["data"]["node"] for event in result.events if event["type"] == "executing"} | set(result.cached)
    assert "sampler" in ran
    assert not {"lora", "mode"} & ran


def test_of_two_samplers_behind_a_lazy_switch_only_the_one_that_ran_is_reported(run):
    flow = Flow()
    branches = {name: flow.sampled(flow.model, name) for name in ("on_true", "on_false")}
    for on, sampler in ((True, "on_true"), (False, "on_false")):
        flow.saved(flow.add("if", "ComfySwitchNode", switch=flow.add("on", "PrimitiveBoolean", value=on), **branches))
        assert_exact_on_our_block(run, flow, (sampler,))


def test_an_earlier_run_of_a_branch_that_is_now_left_out_is_not_reported(run):
    flow = Flow()
    other = flow.add("other", "UNETLoader", unet_name="another family", weight_dtype="default")
    branches = {"on_true": flow.sampled(flow.model), "on_false": flow.sampled(other, "on stock")}
    for on, samplers in ((True, ["sampler"]), (False, [])):
        computed = flow.add("on", "StringContains", string=str(on), substring="True", case_sensitive=True)
        flow.saved(flow.add("if", "ComfySwitchNode", switch=computed, **branches))
        assert list(statuses(run("exact", flow))) == samplers


@pytest.mark.parametrize(
    ("second", "samplers"), [("qwen_image_2512", ("first", "second")), ("another family", ("first",))]
)
def test_two_models(run, prompt_of, second, samplers):
    flow = Flow()
    refiner = flow.add("refiner", "UNETLoader", unet_name=second, weight_dtype="default")
    flow.saved(flow.sampled(refiner, "second", latent_image=flow.sampled(flow.model, "first")))
    prompt = prompt_of(assert_exact_on_our_block(run, flow, samplers))
    assert prompt[prompt["decode"]["inputs"]["vae"][0]]["inputs"]["used_with"] == refiner


def test_of_two_loaders_behind_a_lazy_switch_only_one_runs(run):
    flow = Flow()
    unused = flow.add("unused", "UNETLoader", unet_name="never loaded", weight_dtype="default")
    flow.model = flow.add("if", "ComfySwitchNode", switch=False, on_true=unused, on_false=flow.model)
    result = assert_exact_on_our_block(run, flow.inspected().saved(flow.sampled(flow.model)))
    assert result.outputs["inspect"]["modes"] == ["exact"] * 3
    assert "unused" not in {event["data"]["node"] for event in result.events if event["type"] == "executing"}


def test_an_output_that_needs_no_model_does_not_fail_with_its_loader(run, client):
    flow = Flow("not wanted")
    flow.sink(flow.sampled(flow.model))
    flow.add("preview", "PreviewImage", images=flow.add("decode", "VAEDecode", samples=flow.start, vae=flow.vae))
    del flow[flow.model[0]]["inputs"]["unet_name"]
    client.post("/settings/QwenFast.Mode", "fast")
    prompt_id = client.post("/prompt", {"prompt": flow})["prompt_id"]  # `run` would cancel what is only partly valid
    run("fast", {"wait": {"class_type": "PreviewAny", "inputs": {"source": "done"}}})
    assert list(client.history(prompt_id)["outputs"]) == ["preview"]


def test_the_status_follows_an_image_that_was_worked_on(run):
    flow = Flow()
    flow.saved(flow.sampled(flow.model))
    pasted = {"destination": ["load", 0], "source": ["decode", 0], "x": 0, "y": 0, "resize_source": False}
    flow.add("status", "QwenKernelStatus", after=flow.add("pasted", "ImageCompositeMasked", **pasted))
    flow.add("lost", "QwenKernelStatus", after=["load", 0])
    result = run("exact", flow)
    assert result.status("status") | {"node": "sampler"} == result.status("save")
    assert (result.status("lost")["verdict"], "no sampler" in result.status("lost")["notes"][0]) == ("unknown", True)
    with pytest.raises(PromptError, match="Connect a latent or an image to after"):
        run("exact", {"status": {"class_type": "QwenKernelStatus", "inputs": {}}})


def test_a_model_that_is_made_inside_a_node(run):
    flow = Flow()
    assert_exact_on_our_block(run, flow.saved(flow.sampled(flow.add("maker", "ModelMadeInside"))))


def test_a_model_that_cannot_be_copied_runs_on_stock_and_says_why(run):
    flow = Flow()
    flow.saved(flow.sampled(flow.add("swap", "BlockSwap", model=flow.model)))
    stock, ours = run("off", flow), run("exact", flow)
    (status,) = statuses(ours).values()
    assert (bits(ours), status["verdict"], status["node"]) == (bits(stock), "not sped up", "sampler")
    assert ("block swap" in status["summary"], status["advice"]) == (True, "Put Qwen Speed Mode before that node.")


def test_the_editor_is_told_of_qwen_image_on_stock_and_of_a_cancelled_run(client, run):
    def reports(result):
        return client.get(f"/qwen_fast/reports?prompts=unknown,{result.history['prompt'][1]}")

    for flow, offered in ((Flow("another family", "hunyuan_image"), False), (Flow(), True)):
        assert reports(run("off", flow.saved(flow.sampled(flow.model))))["ran_on_stock"] == offered
    assert not reports(run("exact", flow))["ran_on_stock"]
    prompt = client.submit(flow.saved(flow.sampled(flow.model, steps=10000, denoise=1.0)))
    client.wait_for_event(prompt, "progress")
    client.interrupt()
    result = client.wait(prompt)
    (told,) = (event["data"]["status"] for event in result.events if event["type"] == "qwen_fast.run")
    assert (reports(result)["switch"], told["verdict"]) == ([told], "cancelled")


def test_an_invalid_prompt_is_refused_as_it_is_without_the_switch(run):
    def refusal(mode, flow):
        with pytest.raises(PromptError, match="answered 400") as error:
            run(mode, flow)
        return str(error.value)

    for node, socket, value in (
        ("sampler", "model", ["clip", 0]),
        ("sampler", "model", ["gone", 0]),
        ("save", "images", ["sampler", 0]),
    ):
        flow = Flow()
        flow.saved(flow.sampled(flow.model))
        del flow["sink"]
        flow[node]["inputs"][socket] = value
        assert refusal("fast", flow)[:150] == refusal("off", flow)[:150]
    assert "no class_type" in refusal("fast", {"1": {}})


def test_a_cycle_is_refused_in_the_prompt_s_own_nodes(run):
    flow = Flow()
    flow.saved(flow.sampled(flow.model))
    flow["sampler"]["inputs"]["model"] = flow.add(
        "if", "ComfySwitchNode", switch=True, on_true=["if too", 0], on_false=flow.model
    )
    flow.add("if too", "ComfySwitchNode", switch=True, on_true=["sampler", 0], on_false=flow.model)
    with pytest.raises(PromptError, match="Dependency cycle detected") as error:
        run("fast", flow)
    assert "QwenFastSwitch" not in str(error.value)


def test_a_malformed_request_is_comfyui_s_to_refuse(client, narrow_server):
    flow = Flow()
    flow.saved(flow.sampled(flow.speed_mode(flow.model, "exact")))
    with pytest.raises(PromptError, match="invalid_prompt_id"):
        client.post("/prompt", {"prompt": flow, "prompt_id": ""})
    with pytest.raises(PromptError, match="no_prompt"):
        client.post("/prompt", [])
    assert "on_prompt_handler" not in narrow_server.log_text()


def test_a_setting_that_is_no_mode_counts_as_off_and_is_named(run, prompt_of, narrow_server):
    flow = Flow().inspected()
    assert prompt_of(run("turbo", flow)) == flow
    assert "the setting QwenFast.Mode is 'turbo', so it counts as off" in narrow_server.log_text()


def test_each_user_has_their_own_setting_and_nobody_has_none(narrow_server):
    """With no cache, as ComfyUI then asks the inserted nodes for no fingerprint."""
    server = Server(flags=["--multi-user", "--cache-none"])
    loaders = "custom_nodes/narrow_loaders.py"
    (server.base / loaders).symlink_to((narrow_server.base / loaders).resolve())
    flow = Flow()
    flow.inspected().saved(flow.sampled(flow.model))
    with server:
        client, user = server.client, server.client.post("/users", {"username": "Ada"})

        def post_as_user(path, body):
            request = urllib.request.Request(server.url + path, json.dumps(body).encode(), {"comfy-user": user})
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
                return json.loads(response.read() or "null")

        post_as_user("/settings/QwenFast.Mode", "exact")
        theirs = post_as_user("/prompt", {"prompt": flow})["prompt_id"]
        assert client.run(flow).outputs["inspect"]["modes"] == [None] * 3
        outputs = client.history(theirs)["outputs"]
        assert (outputs["inspect"]["modes"], outputs["save"]["qwen_fast"][0]["mode"]) == (["exact"] * 3, "exact")
        assert "User settings not found" not in server.log_text()
