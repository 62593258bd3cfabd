"""Our 2.1 forward under ComfyUI's patcher and sampler, with native kernels and without."""

import sys
from functools import partial

import pytest
import torch
from comfy.patcher_extension import WrappersMP
from kernel_cases import ON_GPU, error
from models21 import with_seeded_lora21
from sampling import assert_fast_path, moded, states
from sampling21 import BLOCKS, EDIT, PROMPTS, model, sample, watched, with_cache

from qwen_fast.model_patch.status import last_status


def error_against_fp32(patcher, wide, prompt):
    """Of all six forwards: two that fill the cache, and four that read it. Stock runs `wide` on the same inputs."""
    inputs, outputs, expected = [], [], []

    def record(args, output):
        x, timesteps, context, references, slots = args[:5]
        timesteps = (timesteps * 1000).to(x.dtype) / 1000  # half precision rounds it
        inputs.append((x.float(), timesteps.float(), context.float(), [r.float() for r in references or ()], slots))
        outputs.append(output.float())

    def repeat(executor, *args, **kwargs):
        expected.append(executor(*inputs[len(expected)], args[-1], **kwargs))
        return expected[-1]

    sample(watched(patcher, record), prompt, batch=2)
    wide = with_cache(wide, device="off")
    wide.add_wrapper(WrappersMP.DIFFUSION_MODEL, repeat)
    sample(wide, prompt, batch=2)
    return error(torch.stack(outputs), torch.stack(expected))


@pytest.mark.parametrize("fused_mlp", [True, False])
@pytest.mark.parametrize("prompt", PROMPTS)
def test_matches_stock_in_fp32(ran, prompt, fused_mlp):
    tuned = partial(with_seeded_lora21, targets=["img_mlp.proj", "attn.to_k"], size=0.5)
    stock, wide = tuned(model(fused_mlp=fused_mlp)), tuned(model(fused_mlp=fused_mlp, dtype=torch.float32))
    allowed = 1.1 * error_against_fp32(stock, wide, PROMPTS[prompt]) if ON_GPU else 1e-5
    ours = moded(stock)
    assert error_against_fp32(ours, wide, PROMPTS[prompt]) <= allowed
    ran(ours)
    assert last_status(ours)["model"] == "qwen_image21"
    assert last_status(ours)["features"]["prefix_cache"] == {"state": "active", "calls": 4 * BLOCKS}


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["fast", "8bit"])
@pytest.mark.parametrize(
    "options", [{}, {"dtype": torch.float16}, {"format": "fp8"}, {"format": "int8_convrot"}], ids=str
)
def test_every_format_runs_natively_with_a_lora(mode, options):
    stock, wide = with_seeded_lora21(model(**options)), with_seeded_lora21(model(dtype=torch.float32))
    # A plain fp8 file is itself further from bf16 than a scaled one, so it is held against stock on that file.
    against_scaled = mode == "8bit" and options.get("format") != "fp8"
    yardstick = with_seeded_lora21(model(format="fp8_scaled")) if against_scaled else stock
    allowed = (1.25 if mode == "8bit" else 1.1) * error_against_fp32(yardstick, wide, EDIT)
    ours = moded(stock, mode)
    assert error_against_fp32(ours, wide, EDIT) <= allowed
    assert_fast_path(ours)
    assert mode == "fast" or states(ours)["gemm_8bit"] == "active"


@pytest.mark.parametrize("prompt", [EDIT, {"references": [(576, 512)]}] if ON_GPU else [EDIT], ids=str)
def test_replay_equals_eager_after_the_latents_and_then_the_prompt_change(ran, prompt):
    changes = [{}, {"seed": 2}, {"seed": 2, "text_seed": 1}]
    expected = [sample(moded(model(), cuda_graphs=False), prompt, **change) for change in changes]
    ours = moded(model())
    for index, change in enumerate(changes):
        assert torch.equal(sample(ours, prompt, **change), expected[index])
        assert index == 0 or last_status(ours)["graphs"]["captures"] == 0
        ran(ours)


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
