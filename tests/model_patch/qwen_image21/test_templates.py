"""What users put into 2.1's templates, on native kernels: files, LoRAs, cfg, references and the cache node."""

from itertools import product

import nodes
import pytest
import torch
from kernel_cases import ON_GPU, error
from models21 import HOST_HAS_21, seeded_conditioning21, seeded_latent21, seeded_model21, with_seeded_lora21
from sampling import HALF, assert_fast_path, moded, states
from sampling21 import with_cache

from qwen_fast.model_patch.status import last_status
from qwen_fast.tools.recipe21 import ATTENTION, HALVES, MLP

pytestmark = pytest.mark.kernels
gpu = pytest.mark.gpu
BLOCKS, STEPS = (3, 3) if ON_GPU else (1, 2)
# In pixels. Some sides of the references have the target's parity in tokens, and some the other.
TARGET, *SIZES = [(192, 128), (112, 192), (192, 80), (48, 128)] if ON_GPU else [(48, 32), (32, 48), (48, 16), (16, 32)]
EDITS = [(file, *job) for file in ("int8_convrot", "bf16", "fp8") for job in [(3, 1.0), (2, 1.0), (1, 4.0)]]
CACHE_SETTINGS = list(product(("auto", "gpu", "cpu", "off"), ("default", "int8", "int4")))


def cases(names, every, interpreted):
    """The interpreter takes seconds for each, so it runs only some."""
    return pytest.mark.parametrize(names, [pytest.param(*c, marks=() if c in interpreted else gpu) for c in every])


def model(file, dtype=HALF):
    return seeded_model21(BLOCKS, format=file, dtype=dtype)


def in_fp32(file):
    """The file's own weights, where a LoRA is added and every product taken in fp32."""
    wide = model("bf16", torch.float32)
    for name, value in model(file).model.named_parameters():
        wide.model.get_parameter(name).copy_(value.dequantize() if hasattr(value, "_qdata") else value)
    return wide


def sample(patcher, references=1, cfg=1.0):
    """In the model's own scale: the VAE's means would hide some of an error."""
    prompts = (seeded_conditioning21(tokens, tokens, references=SIZES[:references]) for tokens in (6, 4))
    latent = seeded_latent21(*TARGET)
    samples = nodes.common_ksampler(patcher, 1, STEPS, cfg, "euler", "simple", *prompts, latent)[0]["samples"]
    return patcher.model.process_latent_in(samples)


def assert_as_precise_as_stock(stock, wide, **job):
    truth, ours = sample(wide, **job), moded(stock)
    allowed, found = 1.1 * error(sample(stock, **job), truth), error(sample(ours, **job), truth)
    print(f"error {found:.5f} of {allowed:.5f}")
    assert found <= allowed
    assert_fast_path(ours)
    assert states(ours)["swiglu"] == "active"
    return ours


@cases("file, references, cfg", EDITS, interpreted=[("int8_convrot", 3, 1.0), ("bf16", 2, 1.0), ("fp8", 1, 4.0)])
def test_an_edit_is_as_precise_as_stock(file, references, cfg):
    ours = assert_as_precise_as_stock(model(file), in_fp32(file), references=references, cfg=cfg)
    assert last_status(ours)["blocks"]["pack"] == BLOCKS * STEPS * (1 if cfg == 1 else 2)
    assert states(ours)["prefix_cache"] == "active"


def tuned(patcher):
    """One LoRA on every layer, which takes the halves of `gate_up` apart, and another on its second half alone."""
    patcher = with_seeded_lora21(patcher, targets=ATTENTION + MLP, size=0.3)
    return with_seeded_lora21(patcher, -0.5, targets=HALVES[1:], rank=5, size=0.5, seed=1)


@pytest.mark.parametrize("file", ["int8_convrot", *(pytest.param(f, marks=gpu) for f in ("fp8", "fp8_scaled"))])
def test_loras_stay_beside_8_bit_weights(file):
    ours = assert_as_precise_as_stock(tuned(model(file)), tuned(in_fp32(file)))
    assert states(ours)["lora"] == "active"
    assert ours.model.current_weight_patches_uuid != ours.patches_uuid
    assert not any(getattr(layer, "weight_function", None) for layer in ours.model.modules())
    untouched = dict(model(file).model.named_parameters())
    for name, weight in ours.model.named_parameters():
        stored, expected = (getattr(each, "_qdata", each).cpu().float() for each in (weight, untouched[name]))
        assert torch.equal(stored, expected), name


@gpu
def test_loras_on_a_bf16_file_are_as_precise_as_stock():
    ours = assert_as_precise_as_stock(tuned(model("bf16")), tuned(in_fp32("bf16")))
    assert states(ours).get("lora") != "active"  # baked in, which costs a step nothing


@cases("device, dtype", CACHE_SETTINGS, interpreted=[("cpu", "int8")])
def test_each_setting_of_the_cache_node(device, dtype):
    stock, wide = with_cache(model("int8_convrot"), device=device, dtype=dtype), in_fp32("int8_convrot")
    if HOST_HAS_21 or dtype == "default" or device == "off":
        ours = assert_as_precise_as_stock(stock, wide)
    else:  # the stand-in's cache loses nothing, so it sets no bound
        ours = moded(stock)
        assert error(sample(ours), sample(wide)) < {"int8": 0.02, "int4": 0.2}[dtype]
        assert_fast_path(ours)
    assert states(ours)["prefix_cache"] == ("off" if device == "off" else "active")
