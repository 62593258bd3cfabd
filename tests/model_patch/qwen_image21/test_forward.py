"""Our 2.1 forward, on the stand-in under ComfyUI's patcher and sampler, with native kernels and without."""

import sys
from functools import partial

import comfy.model_management
import nodes
import pytest
import torch
from comfy.patcher_extension import WrappersMP
from kernel_cases import ON_GPU, error
from sampling import assert_fast_path, moded, states

from qwen_fast.kernels import backend
from qwen_fast.model_patch.qwen_image21 import prefix_cache
from qwen_fast.model_patch.runtime.state import find_state
from qwen_fast.model_patch.status import last_status
from qwen_fast.tools.seeded.qwen_image21.lora import with_seeded_lora21
from qwen_fast.tools.seeded.qwen_image21.seeded import seeded_conditioning21, seeded_latent21, seeded_model21
from qwen_fast.tools.seeded.qwen_image21.twin import diffusers_twin, run_diffusers

PROMPTS = {
    "text": {},
    "one reference": {"references": [(32, 96)]},
    "two references": {"references": [(64, 32), (32, 32)]},
}
EDIT = PROMPTS["two references"]
BLOCKS = 3


@pytest.fixture(params=["native", "unavailable"] if ON_GPU else ["unavailable"])
def ran(request, monkeypatch):
    """Takes Triton away or leaves it, and returns the matching assertion on a model's last run."""
    if request.param == "native":
        return assert_fast_path
    monkeypatch.setattr(backend, "triton", None)

    def on_references(patcher):
        assert last_status(patcher)["blocks"]["stock"] == 0, last_status(patcher)
        assert states(patcher)["qk_norm_rope"] == states(patcher)["swiglu"] == "fallback"
        assert states(patcher)["cuda_graph"] == ("active" if ON_GPU else "fallback")

    return on_references


def model(**options):
    return seeded_model21(BLOCKS, **{"dtype": torch.bfloat16 if ON_GPU else torch.float32} | options)


def sample(patcher, prompt=EDIT, text_seed=0, seed=1, batch=1, tokens=7):
    positive, negative = seeded_conditioning21(tokens, text_seed, **prompt), seeded_conditioning21(4, 99, **prompt)
    latent = seeded_latent21(96, 64, batch=batch)
    return nodes.common_ksampler(patcher, seed, 3, 3.0, "euler", "simple", positive, negative, latent)[0]["samples"]


def watched(patcher, watch):
    """A clone that calls `watch(arguments, output)` after each forward."""

    def wrapper(executor, *args, **kwargs):
        output = executor(*args, **kwargs)
        watch(args, output)
        return output

    clone = patcher.clone()
    clone.add_wrapper(WrappersMP.DIFFUSION_MODEL, wrapper)
    return clone


def with_cache(patcher, **options):
    clone = patcher.clone()
    clone.model_options["transformer_options"]["qwen_image21_cache"] = options
    return clone


@pytest.fixture
def entries(monkeypatch):
    made, create = [], prefix_cache.Entry
    monkeypatch.setattr(prefix_cache, "Entry", lambda *args: made.append(create(*args)) or made[-1])
    return made


def errors_against_diffusers(patcher, reference, prompt):
    """Of all six forwards: two that fill the cache, and four that read it. Half precision rounds the timestep."""
    twin, outputs, expected = diffusers_twin(reference), [], []

    def compare(args, output):
        x, timesteps, context, references, slots = args[:5]
        timesteps = ((timesteps * 1000).to(x.dtype) / 1000).float()
        references = [reference.float() for reference in references or ()]
        outputs.append(output.float())
        expected.append(run_diffusers(twin, x.float(), timesteps, context.float(), references, slots or []))

    sample(watched(patcher, compare), prompt, batch=2)
    return error(torch.stack(outputs), torch.stack(expected))


@pytest.mark.parametrize("fused_mlp", [True, False])
@pytest.mark.parametrize("prompt", PROMPTS)
def test_matches_diffusers(ran, prompt, fused_mlp):
    stock = with_seeded_lora21(model(fused_mlp=fused_mlp), targets=["img_mlp.proj", "attn.to_k"], size=0.5)
    allowed = 1.1 * errors_against_diffusers(stock, stock, PROMPTS[prompt]) if ON_GPU else 1e-5
    ours = moded(stock)
    assert errors_against_diffusers(ours, stock, PROMPTS[prompt]) <= allowed
    ran(ours)
    assert last_status(ours)["model"] == "qwen_image21"
    assert last_status(ours)["features"]["prefix_cache"] == {"state": "active", "calls": 4 * BLOCKS}


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["fast", "8bit"])
@pytest.mark.parametrize(
    "options", [{}, {"dtype": torch.float16}, {"format": "fp8"}, {"format": "int8_convrot"}], ids=str
)
def test_every_format_runs_natively_with_a_lora(mode, options):
    stock, plain = with_seeded_lora21(model(**options)), with_seeded_lora21(model())
    # A plain fp8 file is itself further from bf16 than a scaled one, so it is held against stock on that file.
    against_scaled = mode == "8bit" and options.get("format") != "fp8"
    yardstick = with_seeded_lora21(model(format="fp8_scaled")) if against_scaled else stock
    allowed = (1.25 if mode == "8bit" else 1.1) * errors_against_diffusers(yardstick, plain, EDIT)
    ours = moded(stock, mode)
    assert errors_against_diffusers(ours, plain, EDIT) <= allowed
    assert_fast_path(ours)
    assert mode == "fast" or states(ours)["gemm_8bit"] == "active"


def test_cached_equals_recomputed_and_host_memory(ran):
    ours = moded(model())
    cached = sample(ours)
    assert torch.equal(sample(with_cache(ours, device="cpu")), cached)
    assert not ON_GPU or "host memory" in last_status(ours)["notes"][0]
    assert torch.equal(sample(with_cache(ours, device="off")), cached)
    assert states(ours)["prefix_cache"] == "off"
    ran(ours)


def test_a_cache_that_fits_nowhere_is_recomputed_and_says_so(monkeypatch):
    ours = moded(model())
    cached = sample(ours)
    monkeypatch.setattr(prefix_cache.PrefixCache, "_device_for", lambda *_: None)
    assert torch.equal(sample(ours), cached)
    assert "recomputed" in last_status(ours)["features"]["prefix_cache"]["reason"]


@pytest.mark.parametrize(("dtype", "share", "allowed"), [("int8", 1, 0.02), ("int4", 2, 0.2)])
def test_a_quantised_cache_is_smaller_and_close(entries, dtype, share, allowed):
    ours, sizes = moded(model()), []
    ours = watched(ours, lambda *_: sizes.append(entries[-1].data.numel()))
    full = sample(ours)
    assert 0 < error(sample(with_cache(ours, dtype=dtype)), full) < allowed
    assert sizes[6] == sizes[0] // share


@pytest.mark.parametrize(("levels", "allowed"), [(127, 0.008), (7, 0.15)])
def test_an_outlier_does_not_flatten_a_quantised_cache(levels, allowed):
    keys_values = torch.randn(2, 1, 50, 256, generator=torch.Generator().manual_seed(0))
    keys_values[..., 5::128] += 30
    entry = prefix_cache.Entry((1, 2, 1, 50, 2, 128), torch.float32, torch.device("cpu"), levels)
    entry.put(0, keys_values)
    assert error(entry.get(0, keys_values), keys_values) < allowed


def test_the_host_s_switch_and_reset_reach_our_cache(entries):
    ours = moded(model())
    network, cached = ours.model.diffusion_model, sample(ours)
    assert torch.equal(sample(watched(ours, lambda *_: network.reset_prefix_cache(True))), cached)
    assert len(entries) == 2 + 6
    assert torch.equal(sample(watched(ours, lambda *_: network.reset_prefix_cache(False))), cached)
    assert len(entries) == 2 + 6 + 1
    assert states(ours)["prefix_cache"] == "off"


def test_the_cache_owns_its_storage_and_ends_with_the_run(ran, entries):
    ours, first_seen = moded(model()), {}

    def inspect(args, output):
        scratch = find_state(ours.model.diffusion_model).arena._views.values()
        for entry in entries:
            for tensor in (entry.data, entry.table):
                assert tensor.untyped_storage().nbytes() == tensor.nbytes
                assert not any(0 <= tensor.data_ptr() - buffer.data_ptr() < buffer.nbytes for buffer in scratch)
            assert torch.equal(entry.data, first_seen.setdefault(id(entry), entry.data.clone()))

    sample(watched(ours, inspect), batch=2)
    ran(ours)
    assert sorted(kept.shape[2:4] for kept in first_seen.values()) == [(2, 4 + 12), (2, 7 + 12)]
    assert [entry.data.numel() for entry in entries] == [0, 0]


@pytest.mark.parametrize("stop", [comfy.model_management.InterruptProcessingException, ValueError])
def test_the_cache_is_freed_when_a_run_is_cancelled_or_fails(entries, stop):
    def fail(*_):
        raise stop

    with pytest.raises(stop):
        sample(watched(moded(model()), fail))
    assert [entry.data.numel() for entry in entries] == [0]


def test_batch_rows_have_their_own_prefix(ran):
    """Equal lengths make ComfyUI put both conditions in one batch."""
    stock = model()
    ours = moded(stock)
    assert error(sample(ours, tokens=4), sample(stock, tokens=4)) < (0.03 if ON_GPU else 1e-5)
    assert last_status(ours)["blocks"]["pack"] == 3 * BLOCKS
    ran(ours)


@pytest.mark.parametrize("prompt", [EDIT, {"references": [(576, 512)]}] if ON_GPU else [EDIT], ids=str)
def test_replay_equals_eager_after_the_latents_and_then_the_prompt_change(ran, prompt):
    changes = [{}, {"seed": 2}, {"seed": 2, "text_seed": 1}]
    expected = [sample(moded(model(), cuda_graphs=False), prompt, **change) for change in changes]
    ours = moded(model())
    for index, change in enumerate(changes):
        assert torch.equal(sample(ours, prompt, **change), expected[index])
        assert index == 0 or last_status(ours)["graphs"]["captures"] == 0
        ran(ours)


def test_references_are_computed_once_for_each_condition(ran):
    ours, calls = moded(model()), []
    sample(ours)
    with ours.model.diffusion_model.txt_in.register_forward_hook(lambda *_: calls.append(1)):
        sample(ours)
    assert len(calls) == 2
    ran(ours)


def test_exact_and_hooks_run_stock_and_say_why():
    stock = model()
    exact, hooked = moded(stock, "exact", strict=True), moded(stock)
    expected = sample(stock)
    assert torch.equal(sample(exact), expected)
    assert set(states(exact).values()) == {"off"}
    hooked.set_model_patch(lambda args: args, "single_block")
    assert torch.equal(sample(hooked), expected)
    assert last_status(hooked)["blocks"] == {"pack": 0, "stock": 6 * BLOCKS}
    assert "single_block" in last_status(hooked)["features"]["qk_norm_rope"]["reason"]


@pytest.mark.parametrize("changed", ["pe_embedder", "build_sequence", "prefix_cached_attention"])
def test_another_pack_s_positions_or_attention_run_stock(monkeypatch, changed):
    ours = moded(model())
    network = ours.model.diffusion_model
    sample(ours)
    owner, name = {
        "pe_embedder": (network.pe_embedder, "forward"),
        "build_sequence": (network, changed),
        "prefix_cached_attention": (sys.modules[type(network).__module__], changed),
    }[changed]
    monkeypatch.setattr(owner, name, partial(getattr(owner, name, print)), raising=False)
    sample(ours)
    assert last_status(ours)["blocks"] == {"pack": 0, "stock": 6 * BLOCKS}


def test_a_hook_that_comes_after_the_first_step_is_called():
    def late(executor, x, timesteps, *args, **kwargs):
        if timesteps[0] > 0.99:
            return executor(x, timesteps, *args, **kwargs)
        with executor.class_obj.transformer_blocks[1].img_mlp.register_forward_hook(lambda m, args, out: -30 * out):
            return executor(x, timesteps, *args, **kwargs)

    stock = model()
    plain, hooked = sample(stock), stock.clone()
    hooked.add_wrapper(WrappersMP.DIFFUSION_MODEL, late)
    ours, expected = moded(hooked), sample(hooked)
    assert error(sample(ours), expected) < error(plain, expected) / 4
    assert last_status(ours)["blocks"] == {"pack": 2 * BLOCKS, "stock": 4 * BLOCKS}


def test_a_host_with_other_arithmetic_fails_the_first_use_check(monkeypatch):
    stock = model()
    block = type(stock.model.diffusion_model.transformer_blocks[0].img_mlp)
    monkeypatch.setattr(block.forward, "__code__", (lambda self, x: x).__code__)
    ours = moded(stock)
    assert torch.equal(sample(ours), sample(stock))
    assert "first-use check" in last_status(ours)["features"]["norm_modulate"]["reason"]
