"""Every local Qwen-Image template's chain, on narrow seeded weights in its file's format."""

from pathlib import Path

import pytest
import torch
from comparing import CLOSE, CLOSE_IN_8_BITS, MODES, assert_matches, narrow
from sampling import assert_fast_path, moded, text
from stock_nodes import diffsynth, fun, instantx, left_half, lora_file, node, outputs, picture, vae
from template_chains import PACKAGE, templates

from qwen_fast.tools.seeded import seeded_latent

pytestmark = pytest.mark.skipif(PACKAGE is None, reason="needs the package comfyui-workflow-templates-json")

TEMPLATES = templates()
# Templates with the same chain share one test, under the last one's name.
CHAINS = {repr(c): pytest.param(c, id=f"{name}-{i}") for name, cs in TEMPLATES.items() for i, c in enumerate(cs)}
PAGE = Path(__file__).parents[3] / "docs" / "compatibility.md"
SIDE = 32
STEPS = 3
CONTROL_NETS = {"Fun": fun, "InstantX": instantx, "InstantX inpainting": lambda: instantx(inpainting=True)}
LABELS = {"LoraLoaderModelOnly": "LoRA", "CFGNorm": "CFGNorm", "QwenImageDiffsynthControlnet": "DiffSynth patch"}


def build_model(chain):
    patcher = narrow(1, **chain.model)
    for index, (name, inputs) in enumerate(chain.patches):
        if name == "LoraLoaderModelOnly":
            inputs = inputs | {"lora_name": lora_file(1, seed=index)}
        elif name == "QwenImageDiffsynthControlnet":
            inputs = inputs | {"model_patch": diffsynth(), "vae": vae(), "image": picture(1, SIDE, SIDE)}
        patcher = node(name, model=patcher, **inputs)
    assert bool(patcher.patches) == any(name == "LoraLoaderModelOnly" for name, _ in chain.patches)
    return patcher


def build_conditioning(chain):
    references = [(SIDE + 16 * index, SIDE) for index in range(chain.references)]
    sides = [text(tokens, references=references) for tokens in (9, 6)]
    for name, inputs in chain.conditioning:
        if "control_net" in inputs:
            hint = {"control_net": CONTROL_NETS[inputs["control_net"]](), "vae": vae(), "image": picture(1)}
            hint |= {"mask": left_half()} if "Inpainting" in name else {}
            both = outputs(name, positive=sides[0], negative=sides[1], **inputs | hint)
            sides = [both[0], both[1]]
        else:
            sides = [node(name, conditioning=side, **inputs) for side in sides]
    return sides


def run(chain, patcher):
    positive, negative = build_conditioning(chain)
    latent = seeded_latent(SIDE, SIDE, frames=chain.frames)
    if chain.noise_mask:
        latent = node("SetLatentNoiseMask", samples=latent, mask=left_half())
    name, inputs = chain.sampler
    if name == "KSampler":
        inputs = inputs | {"model": patcher, "positive": positive, "negative": negative, "seed": 1, "steps": STEPS}
    else:
        inputs = {
            "noise": node(inputs["noise"]),
            "guider": node("BasicGuider", model=patcher, conditioning=positive),
            "sampler": node("KSamplerSelect", sampler_name=inputs["sampler_name"]),
            "sigmas": node("ManualSigmas", sigmas=inputs["sigmas"]),
        }
    return node(name, latent_image=latent, **inputs)["samples"]


@pytest.mark.parametrize("chain", CHAINS.values())
def test_the_chain_runs_on_our_block_and_follows_stock(chain):
    """Each mode starts from a fresh model: with a LoRA on 8-bit weights, stock's first run differs from its second."""
    expected = run(chain, build_model(chain))
    assert torch.isfinite(expected).all()
    sixteen_bits = (chain.model["format"], chain.model["weight_dtype"]) == ("bf16", "default")
    for mode in MODES:
        ours = moded(build_model(chain), mode)
        assert_matches(mode, run(chain, ours), expected, CLOSE if sixteen_bits else CLOSE_IN_8_BITS)
        stocks_layers = mode == "exact" and chain.model["format"] in ("fp8_mixed", "int8_convrot")
        assert_fast_path(ours, graphs=chain.sampler.node == "KSampler" and not stocks_layers)


def features(chain):
    yield from (LABELS[name] for name, _ in chain.patches if name in LABELS)
    yield from (f"{inputs['control_net']} ControlNet" for _, inputs in chain.conditioning if "control_net" in inputs)
    yield from ["references"] * bool(chain.references) + ["layers"] * (chain.frames > 1)
    yield from ["noise mask"] * chain.noise_mask + [chain.sampler.node] * (chain.sampler.node != "KSampler")


def table_row(name, chains):
    model = chains[0].model
    file = model["format"] + ("" if model["weight_dtype"] == "default" else f" as {model['weight_dtype']}")
    used = sorted({feature for chain in chains for feature in features(chain)}, key=str.lower)
    return f"| `{name}` | {file} | {', '.join(used) or 'nothing more'} |"


def test_the_manual_lists_every_template():
    rows = [table_row(name, chains) for name, chains in TEMPLATES.items() if chains]
    page = PAGE.read_text(encoding="utf-8")
    assert len(rows) > 20
    assert "\n".join(rows) in page, "The table should be:\n" + "\n".join(rows)
    assert all(f"`{name}`" in page for name in TEMPLATES)
