"""In a real server, the status describes the run that made its latent."""

import uuid

import pytest

from qwen_fast.tools.server.workflow import Workflow

FLIP = {"flip_method": "x-axis: vertically"}


class Flow(Workflow):
    """The stock loader, and samplers of one step that no other test has cached."""

    def __init__(self, file):
        self.model = self.load(file, "UNETLoader")
        self.text = self.conditioning("positive", tokens=4, nonce=uuid.uuid4().hex)

    def in_mode(self, mode, node="mode", **switches):
        return self.add(node, "QwenSpeedMode", model=self.model, mode=mode, **switches)

    def sampled(self, model, node="sampler", sampler="KSampler", **inputs):
        defaults = {"positive": self.text, "latent_image": self.empty_latent(32, 32), "steps": 1}
        return self.sample(model, sampler, node, **defaults | inputs)

    def report(self, latent, node="status"):
        self.add(node, "QwenKernelStatus", model=self.model, after=latent)

    def renamed(self):
        def link(value):
            return [f"new {value[0]}", value[1]] if isinstance(value, list) else value

        inputs = {name: {key: link(value) for key, value in node["inputs"].items()} for name, node in self.items()}
        return {f"new {name}": node | {"inputs": inputs[name]} for name, node in self.items()}


@pytest.fixture
def flow(model_file):
    return Flow(model_file.name)


def told(result):
    """What each Speed Mode was sent."""
    return {e["data"]["node"]: e["data"]["status"] for e in result.events if e["type"] == "qwen_fast.run"}


def test_stock_is_reported_once_speed_mode_is_gone_or_feeds_only_the_status(client, flow):
    exact = flow.in_mode("exact")
    flow.status(exact, flow.sampled(exact))
    assert client.run(flow).status("status")["blocks"]["pack"] > 0
    for model in (exact, flow.model):
        flow.status(model, flow.sampled(flow.model))
        result = client.run(flow)
        status = result.status("status")
        assert [status[key] for key in ("source", "mode", "verdict")] == ["this run", "off", "stock"]
        assert status["blocks"]["pack"] == 0
        assert "stock ran" in status["notes"][0]
        assert told(result) == {}


def test_each_of_two_samplers_keeps_its_own_run_when_cached_and_under_other_ids(client, flow):
    for mode in ("exact", "off"):
        flow.report(flow.sampled(flow.in_mode(mode, f"mode {mode}"), mode), f"status {mode}")
    first = client.run(flow)
    assert told(first) == {f"mode {mode}": first.status(f"status {mode}") for mode in ("exact", "off")}
    assert [status["mode"] for _, status in sorted(told(first).items())] == ["exact", "off"]
    flow["off"]["inputs"]["seed"] = 1
    second, third = client.run(flow), client.run(flow.renamed())
    assert ("exact" in second.cached, "off" in second.cached, "new exact" in third.cached) == (True, False, True)
    assert first.status("status exact") == second.status("status exact") == third.status("new status exact")
    # As with --cache-lru, a node that ran last in one mode now gets a cached latent of another.
    flow["off"]["inputs"] = flow["exact"]["inputs"]
    fourth = client.run(flow)
    assert "off" in fourth.cached
    assert fourth.status("status off") == first.status("status exact")


def test_the_latent_is_followed_to_the_nearest_sampler_or_the_status_says_why_not(client, flow):
    ours = flow.sampled(flow.in_mode("exact"))
    stock = flow.sampled(flow.model, "refiner", latent_image=ours, denoise=0.5)
    noise = flow.add("noise", "RandomNoise", noise_seed=0)
    sigmas = flow.add("sigmas", "BasicScheduler", model=flow.model, scheduler="simple", steps=1, denoise=1.0)
    latents = {
        "through": flow.add("flipped", "LatentFlip", samples=ours, flip_method="x-axis: vertically"),
        "refined": stock,
        "mixed": flow.add("blend", "LatentBlend", samples1=ours, samples2=stock, blend_factor=0.5),
        "unknown": flow.add("noised", "AddNoise", model=flow.model, noise=noise, sigmas=sigmas, latent_image=ours),
        "empty": flow.empty_latent(32, 32),
    }
    for name, latent in latents.items():
        flow.report(latent, name)
    result = client.run(flow)
    assert [result.status(name)["mode"] for name in ("through", "refined")] == ["exact", "off"]
    for name, why in (("mixed", "LatentBlend takes several"), ("unknown", "AddNoise may"), ("empty", "no sampler")):
        assert result.status(name)["source"] != "this run"
        assert why in result.status(name)["notes"][0]
    assert result.status("mixed")["source"] == "previous run"


def test_mode_8bit_without_kernels_says_so_and_denoise_0_after_it_samples_nothing(client, flow):
    flow.report(flow.sampled(flow.in_mode("8bit", native_kernels=False)))
    status = client.run(flow).status("status")
    assert status["features"]["gemm_8bit"] == {"state": "off", "calls": 0, "reason": "native_kernels is off"}
    assert "nothing in 8 bits" in status["notes"][-1]
    for sampler in ("KSampler", "QwenFastSampler"):
        flow.report(flow.sampled(flow.in_mode("exact"), sampler=sampler, denoise=0.0))
        result = client.run(flow)
        status = result.status("status")
        assert (status["mode"], status["verdict"], status["blocks"]["pack"]) == ("exact", "not sampled", 0)
    assert result.status("sampler") == status


def test_a_sampler_with_a_mode_and_no_step_to_take_is_not_called_stock(client, flow):
    ours = flow.in_mode("exact")
    flow.report(flow.sampled(ours, "linked", denoise=flow.add("zero", "PrimitiveFloat", value=0.0)), "hidden")
    inputs = {name: value for name, value in flow["linked"]["inputs"].items() if name not in ("seed", "denoise")}
    late = {"add_noise": "enable", "noise_seed": 0, "start_at_step": 1, "end_at_step": 9}
    flow.report(flow.add("late", "KSamplerAdvanced", **inputs, **late, return_with_leftover_noise="disable"))
    result = client.run(flow)
    assert result.status("status")["verdict"] == "not sampled"
    assert result.status("hidden")["source"] != "this run"
    assert "no step to take" in result.status("hidden")["notes"][0]


def test_a_cancelled_run_gives_the_steps_that_it_took(client, flow):
    exact = flow.in_mode("exact")
    flow.sink(flow.sampled(exact, steps=5000))
    prompt = client.submit(flow)
    client.wait_for_event(prompt, "progress")
    client.interrupt()
    live = told(client.wait(prompt))["mode"]
    del flow["sink"]
    flow.add("status", "QwenKernelStatus", model=exact)
    status = client.run(flow).status("status")
    assert status == live | {"source": "previous run"}
    assert 0 < status["steps"] < status["steps_planned"] == 5000
    assert status["summary"] == f"Cancelled after {status['steps']} of 5000 steps."
    assert "Exception" not in str(status)


def test_speed_mode_hears_of_every_run_that_falls_back_and_strict_leads_with_the_cause(client, flow):
    cause = "the fast block cannot honour the hook input_block_patch, output_block_patch"
    flow.model = flow.in_mode("exact", "overruled")
    sizes = {"block_number": 1, "downscale_factor": 2.0, "start_percent": 0.0, "end_percent": 1.0}
    methods = {"downscale_after_skip": False, "downscale_method": "area", "upscale_method": "area"}
    hooked = flow.add("hook", "PatchModelAddDownscale", model=flow.in_mode("fast"), **sizes, **methods)
    for seed in range(2):
        flow.sink(flow.sampled(hooked, seed=seed))
        summaries = {node: status["summary"] for node, status in told(client.run(flow)).items()}
        assert summaries == {"mode": f"Not sped up: {cause}."}
    flow.in_mode("fast", strict=True)
    error = client.wait(client.submit(flow)).error
    assert error.startswith(f"KSampler: StrictError: {cause}. Remove the node that adds it. Qwen Fast is strict")


@pytest.mark.usefixtures("example_files")
def test_the_vae_row_covers_the_calls_that_lead_to_the_status_also_when_cached(client, flow, on_gpu):
    loaded = flow.add("loaded", "VAELoader", vae_name="qwen_image_vae.safetensors")
    vae = flow.add("vae", "QwenFastVAE", vae=loaded, precision="fast")
    colour = uuid.uuid4().int % 2**24
    pixels = flow.add("pixels", "EmptyImage", width=32, height=32, batch_size=1, color=colour)
    encoded = flow.add("encode", "VAEEncode", pixels=pixels, vae=vae)
    again = flow.add("encode again", "VAEEncode", pixels=flow.add("same", "ImageFlip", image=pixels, **FLIP), vae=vae)
    both = flow.add("both", "LatentBlend", samples1=encoded, samples2=again, blend_factor=0.5)
    latent = flow.sampled(flow.in_mode("exact"), latent_image=both)
    flow.report(latent, "of latent")
    flow.report(flow.add("decode", "VAEDecode", samples=latent, vae=vae), "of image")
    flow.report(flow.sampled(flow.model, "elsewhere"), "of another")
    first, second = client.run(flow), client.run(flow)
    assert {"encode", "decode"} <= set(second.cached)
    for name, decoded in (("of latent", 0), ("of image", on_gpu)):
        status = first.status(name)
        assert status == second.status(name)
        assert (status["source"], status["mode"], status["labels"]["vae"]) == ("this run", "exact", "Faster VAE")
        row = status["features"]["vae"]
        assert (row["decoded"], row["encoded"], row["remembered"]) == (decoded, on_gpu, 1)
        assert row["state"] == ("active" if on_gpu else "fallback")
    assert "vae" not in first.status("of another")["features"]
