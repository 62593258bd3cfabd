"""GGUF files behind their own loader, in every mode, with and without LoRAs."""

import json

import nodes
import pytest
import torch
from comparing import CLOSE, DTYPE, assert_differs, assert_matches
from gguf_models import gguf_model, gguf_model21, with_lora
from kernel_cases import error
from models21 import seeded_conditioning21, seeded_latent21, with_seeded_lora21
from sampling import BRIEF, NATIVE, assert_fast_path, moded, sample, states

from qwen_fast.model_patch.host import memory
from qwen_fast.model_patch.status import last_status
from qwen_fast.tools.seeded import MODULATION
from qwen_fast.tools.seeded.weights import normal

BLOCKS = 3
SHORT = BRIEF | {"steps": 2}
with_and_without_lora = pytest.mark.parametrize("lora", [False, True], ids=["plain", "lora"])
with_either_vectors = pytest.mark.parametrize("vectors", ["F32", "BF16"])  # the type of norms and biases


def load(lora, blocks=BLOCKS, **options):
    return with_lora(gguf_model(blocks, **options)) if lora else gguf_model(blocks, **options)


def assert_all_active(patcher, *features):
    assert_fast_path(patcher)
    assert "fallback" not in states(patcher).values(), last_status(patcher)
    assert {"gguf_unpack", *features} <= {name for name, state in states(patcher).items() if state == "active"}


def reasons(patcher):
    return json.dumps(last_status(patcher)["features"])


@with_and_without_lora
@with_either_vectors
def test_exact_gives_stocks_bits_on_our_block(lora, vectors):
    stock = load(lora, 1, vectors=vectors, **DTYPE)
    ours = moded(stock, "exact")
    assert torch.equal(sample(ours, **SHORT), sample(stock, **SHORT))
    assert_fast_path(ours, graphs=False)


@with_and_without_lora
def test_exact_leaves_a_model_that_does_not_fit_to_stock(lora, monkeypatch):
    stock = load(lora, 1, **DTYPE)
    ours = moded(stock, "exact")
    monkeypatch.setattr(memory, "vram_budget", lambda device: 0)
    assert torch.equal(sample(ours, **SHORT), sample(stock, **SHORT))
    status = last_status(ours)
    assert status["blocks"]["pack"] == 0 < status["blocks"]["stock"]
    assert "GGUF model does not fit" in status["summary"]


@pytest.mark.kernels
def test_a_lora_beside_every_type_is_neither_lost_nor_left_behind():
    plain = load(False, 1)
    stock = with_lora(plain)
    without, expected = sample(plain, **SHORT), sample(stock, **SHORT)
    assert_differs(expected, without)
    ours = moded(stock)
    assert_matches("fast", sample(ours, **SHORT), expected)
    assert_all_active(ours, "text_qkv", "modulation", "lora")
    assert torch.equal(sample(plain, **SHORT), without)
    assert torch.equal(sample(stock, **SHORT), expected)


@pytest.mark.kernels
def test_8bit_multiplies_in_8_bits_with_a_lora():
    stock = load(True, 1)
    ours = moded(stock, "8bit")
    assert_matches("8bit", sample(ours, **SHORT), sample(stock, **SHORT), CLOSE)
    assert_all_active(ours, "gemm_8bit", "lora")


@pytest.mark.kernels
def test_bf16_norms_and_biases_run_on_kernels_and_graphs():
    stock = load(False, 1, vectors="BF16")
    ours = moded(stock)
    assert_matches("fast", sample(ours, **SHORT), sample(stock, **SHORT))
    assert_all_active(ours, "text_qkv", "modulation")


@pytest.mark.parametrize(
    "key", ["img_mlp.net.2.bias", "img_mod.1.bias", "attn.norm_k.weight"], ids=["bias", "modulation", "norm"]
)
def test_a_patch_on_a_bf16_vector_is_kept_beside_a_lora(key):
    plain = load(True, 1, vectors="BF16", **DTYPE)
    stock, key = plain.clone(), f"diffusion_model.transformer_blocks.0.{key}"
    stock.add_patches({key: ("diff", (4 * normal(key, stock.model.get_parameter(key).shape, 0),))})
    expected, ours = sample(stock, **SHORT), moded(stock)
    assert_differs(expected, sample(plain, **SHORT))
    assert_matches("fast", sample(ours, **SHORT), expected)
    assert_fast_path(ours, graphs=False)


@pytest.mark.gpu
@with_and_without_lora
@with_either_vectors
def test_fast_is_as_precise_as_stock_and_repeats(lora, vectors):
    wide, stock = load(lora, vectors=vectors, dtype=torch.float32), load(lora, vectors=vectors)
    for module in wide.model.modules():
        module.dequant_dtype = torch.float32  # the real loader unpacks in fp16 otherwise
    truth, ours = sample(wide), moded(stock)
    first = sample(ours)
    assert_all_active(ours, "text_qkv", "modulation")
    assert error(first, truth) <= 1.1 * error(sample(stock), truth)
    assert torch.equal(sample(moded(stock, cuda_graphs=False, fuse_text_qkv=False)), first)


@pytest.mark.gpu
@with_and_without_lora
@with_either_vectors
def test_8bit_stays_within_two_percent_a_forward(lora, vectors):
    stock, forward = load(lora, vectors=vectors), {"steps": 1, "cfg": 1.0}
    ours = moded(stock, "8bit")
    first = sample(ours)
    assert_all_active(ours, "text_qkv", "modulation", "gemm_8bit")
    assert torch.equal(sample(moded(stock, "8bit", cuda_graphs=False)), first)
    assert_matches("8bit", sample(ours, **forward), sample(stock, **forward), 0.02)


@pytest.mark.gpu
def test_a_new_strength_on_modulation_is_followed_and_moves_no_weight():
    plain, results = load(False), []
    strengths = [with_lora(plain, strength, MODULATION) for strength in (3.0, -3.0)]
    expected = [sample(stock) for stock in strengths]
    assert_differs(*expected)
    for stock, result in zip(strengths, expected, strict=True):
        ours = moded(stock)
        assert_matches("fast", sample(ours), result)
        assert_all_active(ours, "modulation", "lora")
        results.append([weight.data_ptr() for weight in plain.model.parameters()])
    assert results[0] == results[1]


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["fast", "8bit"])
def test_a_lokr_is_left_to_the_loader_beside_a_plain_lora(mode):
    plain = with_lora(load(False))
    stock = with_lora(plain, 2.0, ("attn.to_v", "txt_mlp.net.2", "img_mod.1"), style="lokr")
    expected, ours = sample(stock, cfg=1.0), moded(stock, mode)
    assert_differs(expected, sample(plain, cfg=1.0))
    assert_matches(mode, sample(ours, cfg=1.0), expected)
    assert_fast_path(ours, graphs=False)
    assert states(ours)["modulation"] == states(ours)["lora"] == "active"
    assert "the GGUF loader patches" in reasons(ours)


@pytest.mark.gpu
@with_either_vectors
def test_a_block_that_falls_back_keeps_its_lora(vectors):
    stock = load(True, vectors=vectors)
    expected, ours = sample(stock), moded(stock)
    stock.model.diffusion_model.transformer_blocks[1].attn.register_forward_hook(lambda *_: None)
    assert_matches("fast", sample(ours), expected)
    assert last_status(ours)["blocks"]["pack"] == 2 * last_status(ours)["blocks"]["stock"] > 0


def test_another_type_runs_the_loaders_layer_and_is_named():
    stock = gguf_model(1, ["TQ2_0", "Q8_0", "Q8_0"], **DTYPE)
    ours = moded(stock, "exact")
    assert torch.equal(sample(ours, **SHORT), sample(stock, **SHORT))
    assert_fast_path(ours, graphs=False)
    assert "the GGUF type TQ2_0" in reasons(ours)


def test_a_layer_whose_unpacking_is_replaced_between_runs_is_called():
    stock = gguf_model(1, ["Q8_0"], **DTYPE)
    ours, layer = moded(stock), stock.model.diffusion_model.transformer_blocks[0].img_mlp.net[2]
    before, cast = sample(ours, **SHORT), layer.cast_bias_weight
    layer.cast_bias_weight = lambda x: tuple(-4 * part for part in cast(x))
    expected = sample(stock, **SHORT)
    assert_differs(expected, before)
    assert_matches("fast", sample(ours, **SHORT), expected)
    assert_fast_path(ours, graphs=False)
    assert not NATIVE or "only its own code reads" in reasons(ours)


def sample21(patcher):
    prompt, latent = seeded_conditioning21(7, references=[(32, 32)]), seeded_latent21(64, 32)
    return nodes.common_ksampler(patcher, 1, 3, 1.0, "euler", "simple", prompt, prompt, latent)[0]["samples"]


@pytest.mark.parametrize("mode", ["fast", pytest.param("8bit", marks=pytest.mark.gpu)])
def test_qwen_image_21_with_a_lora(mode):
    plain = gguf_model21(**DTYPE)
    stock = with_seeded_lora21(plain, size=0.5)
    expected, ours = sample21(stock), moded(stock, mode)
    assert_differs(expected, sample21(plain))
    assert_matches(mode, sample21(ours), expected)
    assert last_status(ours)["blocks"]["stock"] == 0 < last_status(ours)["blocks"]["pack"], reasons(ours)
    if NATIVE:
        assert_all_active(ours, "lora")
