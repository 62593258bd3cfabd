"""What each class of card does with each file."""

import comfy.sd
import pytest
import torch
from kernel_cases import DEVICE, INTERPRETED, error
from sampling import BRIEF, HEADS, assert_fast_path, moded, model, sample, states

from qwen_fast.kernels import backend
from qwen_fast.kernels.cards import Card
from qwen_fast.kernels.formats import Format
from qwen_fast.model_patch.host.layers import dequantized
from qwen_fast.model_patch.linear import copies
from qwen_fast.model_patch.linear.formats.dense import Dense
from qwen_fast.model_patch.linear.formats.fp8 import Fp8
from qwen_fast.model_patch.linear.formats.protocol import Choice, LayerUse, Role
from qwen_fast.tools.seeded import ATTENTION, MLP, seeded_lora

FP8, INT8 = Choice(Format.FP8), Choice(Format.ROTATED_INT8)
FP8_COPY, INT8_COPY = FP8._replace(copy=True), INT8._replace(copy=True)
SCALED = Fp8(scaled=True, stock_input=Format.FP8)
USES = [(Dense(torch.bfloat16), "8bit"), (Fp8(), "8bit"), (Fp8(torch.float8_e5m2), "8bit"), (SCALED, "fast")]


@pytest.mark.parametrize(
    ("capability", "expected"),
    [
        ((8, 6), [INT8_COPY, INT8, INT8, Choice()]),
        ((8, 9), [INT8_COPY, INT8, INT8, FP8]),
        ((9, 0), [FP8_COPY, FP8, INT8_COPY, FP8]),
        ((10, 0), [FP8_COPY, FP8, INT8_COPY, FP8]),
        ((12, 0), [INT8_COPY, INT8, INT8, FP8]),
        ((12, 1), [INT8_COPY, INT8, INT8, INT8]),
        ((14, 0), [INT8_COPY, INT8, INT8, INT8]),
    ],
)
def test_each_class_chooses_its_product(monkeypatch, capability, expected):
    monkeypatch.setattr(backend, "TRITON", (3, 6))
    assert [stored.choose(LayerUse(mode, Role.IMAGE, False, Card(capability, 80))) for stored, mode in USES] == expected


def test_triton_s_override_decides_the_card(monkeypatch):
    monkeypatch.setenv("TRITON_OVERRIDE_ARCH", "sm86")
    assert backend.card.__wrapped__(DEVICE).kind.name == "RTX 30"


def in_fp32(patcher):
    """Of the weights as the card holds them. Under dynamic VRAM those in RAM keep the file's type."""
    wide = model(1, dtype=torch.float32)
    for name, value in patcher.model.named_parameters():
        owner, _, part = name.rpartition(".")
        stored = dequantized(value, patcher.model.get_submodule(owner), part, patcher.is_dynamic())
        wide.model.get_parameter(name).copy_(stored)
    return wide


@pytest.mark.kernels
@pytest.mark.parametrize(
    "file",
    [
        {"format": "fp8_scaled"},
        pytest.param({"format": "fp8"}, marks=pytest.mark.gpu),
        pytest.param({"format": "fp8", "weight_dtype": "fp8_e5m2"}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_a_geforce_unpacks_fp8_on_the_card_with_the_lora_beside_it(monkeypatch, file):
    monkeypatch.setattr(backend, "card", lambda device: Card((8, 9), 4))
    monkeypatch.setattr(copies, "_convert", lambda *_: pytest.fail("a layer was copied"))
    job, lora = BRIEF | {"steps": 1} if INTERPRETED else BRIEF, seeded_lora(1, HEADS, targets=ATTENTION + MLP, size=0.5)
    stock = model(1, **file)
    wide = in_fp32(stock)
    tuned, wide_tuned = (comfy.sd.load_lora_for_models(base, None, lora, 1.0, 0)[0] for base in (stock, wide))
    truth, ours = sample(wide_tuned, **job), moded(tuned, "8bit", strict=True)
    assert error(sample(ours, **job), truth) < error(sample(wide, **job), truth) / 5
    assert_fast_path(ours, graphs=not INTERPRETED)
    assert {states(ours)[name] for name in ("weight_upcast", "gemm_8bit", "lora")} == {"active"}
