import comfy.sd
import pytest
import torch
from comfy.patcher_extension import WrappersMP
from kernel_cases import error
from offloading import was_loaded, watching
from sampling import HEADS, assert_fast_path, moded, model, sample, states, text

from qwen_fast.kernels import backend
from qwen_fast.kernels.cards import Card
from qwen_fast.kernels.formats import Format, rotate
from qwen_fast.model_patch.host import memory
from qwen_fast.model_patch.host.patchers import patched_weight
from qwen_fast.model_patch.linear import copies
from qwen_fast.model_patch.linear.formats.dense import Dense
from qwen_fast.model_patch.linear.formats.fp8 import Fp8
from qwen_fast.model_patch.linear.formats.int8 import Int8
from qwen_fast.model_patch.linear.formats.protocol import Choice, LayerUse, Role
from qwen_fast.model_patch.status import last_status
from qwen_fast.tools.seeded import ATTENTION, MLP, MODULATION, TEXT_QKV, seeded_lora

HOPPER, AMPERE = Card((9, 0), 132), Card((8, 6), 82)
# Of one forward through six blocks, against bf16 weights. Each is about a quarter above what an H100 gives.
LARGEST_ERROR = {"bf16": 0.029, "fp8": 0.066, "fp8_scaled": 0.034, "int8_convrot": 0.014}
LAYER = "transformer_blocks.1.attn.to_q"


def with_lora(patcher, blocks=3, **options):
    return comfy.sd.load_lora_for_models(patcher, None, seeded_lora(blocks, HEADS, **options), 1.0, 0)[0]


def one_forward(patcher, **job):
    """The network's own output for a fixed input, without the sampler's arithmetic around it."""
    outputs, clone = [], patcher.clone()
    clone.add_wrapper(WrappersMP.DIFFUSION_MODEL, lambda run, *a, **k: outputs.append(run(*a, **k)) or outputs[-1])
    for _ in range(2):  # stock rounds a LoRA into 8-bit weights only after the call that loads them
        sample(clone, steps=1, cfg=1.0, size=(512, 512), **job)
    return outputs[-1].float()


@pytest.mark.parametrize(
    ("stored", "role", "patched", "gpu", "expected"),
    [
        (Dense(torch.bfloat16), Role.IMAGE, True, HOPPER, Choice(Format.FP8, copy=True)),
        (Dense(torch.bfloat16), Role.IMAGE, False, AMPERE, Choice(Format.ROTATED_INT8, copy=True)),
        (Dense(torch.bfloat16), Role.TEXT, True, HOPPER, Choice()),
        (Dense(torch.bfloat16), Role.SENSITIVE, False, HOPPER, Choice()),
        (Fp8(), Role.IMAGE, False, HOPPER, Choice(Format.FP8)),
        (Fp8(), Role.IMAGE, False, AMPERE, Choice(Format.ROTATED_INT8)),
        (Fp8(), Role.TEXT, False, HOPPER, Choice()),
        (Fp8(), Role.TEXT, True, HOPPER, Choice(Format.ROTATED_INT8, copy=True)),
        (Fp8(scaled=True, protected=True), Role.IMAGE, False, HOPPER, Choice()),
        (Int8(Format.ROTATED_INT8), Role.IMAGE, False, AMPERE, Choice(Format.ROTATED_INT8)),
    ],
)
def test_each_layer_gets_its_format(stored, role, patched, gpu, expected):
    assert stored.choose(LayerUse("8bit", role, patched, gpu)) == expected


@pytest.mark.parametrize(
    ("file", "format"), [("bf16", Format.FP8), ("fp8", Format.ROTATED_INT8), ("fp8_scaled", Format.ROTATED_INT8)]
)
def test_a_copy_holds_a_lora_far_below_one_step(file, format):
    base = model(3, format=file)
    tuned = with_lora(base, rank=64, alpha=8, size=0.08)  # a hundredth of a weight, where fp8's step is a tenth
    layer = base.model.diffusion_model.get_submodule(LAYER)
    before, after = (patched_weight(patcher, LAYER, layer, "weight").cpu() for patcher in (base, tuned))
    copy = copies.QuantizedCopies(tuned, {LAYER: format}).layers[LAYER]
    held = copy.weight.float() * copy.bias[: copy.out_features, None]
    held, delta = rotate(held) if format is Format.ROTATED_INT8 else held, after - before
    assert 0.005 < delta.norm() / before.norm() < 0.02
    assert ((held - before) * delta).sum() / delta.square().sum() == pytest.approx(1, abs=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("targets", [ATTENTION + MLP, MODULATION, TEXT_QKV], ids=["blocks", "modulation", "text"])
@pytest.mark.parametrize("file", ["bf16", "fp8", "int8_convrot"])
def test_a_lora_below_one_step_keeps_its_effect(file, targets):
    """Opposite strengths share all else, so their difference, projected on the true one, is what survived."""
    lora = seeded_lora(3, HEADS, rank=64, alpha=8, size=0.16, targets=targets)

    def effect(make):
        up, down = (
            one_forward(make(lambda m, s=s: comfy.sd.load_lora_for_models(m, None, lora, s, 0)[0])) for s in (1, -1)
        )
        return up - down

    truth = effect(lambda tune: tune(model(3, dtype=torch.float32)))
    ours = effect(lambda tune: moded(tune(model(3, format=file)), "8bit", strict=True))
    assert ((ours * truth).sum() / truth.square().sum()).item() == pytest.approx(1, abs=0.2)


@pytest.mark.gpu
@pytest.mark.parametrize("profile", ["plain", "real_range"])
@pytest.mark.parametrize("file", LARGEST_ERROR)
def test_one_forward_errs_little_more_than_stock_s_scaled_fp8(file, profile):
    """Or than stock on the same file, where the file's own rounding is the larger. `-rP` shows the figures."""
    job = {"positive": text(6, zero_rows=2)}
    truth = one_forward(model(6, profile=profile), **job)
    stock = model(6, profile=profile, format=file)
    ours = moded(stock, "8bit", strict=True)
    contenders = (model(6, profile=profile, format="fp8_scaled"), stock, ours)
    scaled, same_file, found = (error(one_forward(patcher, **job), truth) for patcher in contenders)
    print(f"{profile}, {file}: 8bit {found:.4f}, stock {same_file:.4f}, stock on scaled fp8 {scaled:.4f}")
    assert found <= min(1.25 * (max(scaled, same_file) if file == "fp8" else scaled), LARGEST_ERROR[file])
    assert states(ours)["gemm_8bit"] == "active"


@pytest.mark.gpu
@pytest.mark.parametrize(("file", "measure"), [("bf16", "fp8_scaled"), ("fp8", "fp8")])
def test_a_card_without_fp8_takes_int8(monkeypatch, file, measure):
    """A plain fp8 file is itself further from bf16 than a scaled one, so it is held against stock on that file."""
    truth = sample(model(3))
    yardstick = error(sample(model(3, format=measure)), truth)
    monkeypatch.setattr(backend, "card", lambda device: AMPERE)
    ours = moded(model(3, format=file), "8bit", strict=True)
    assert error(sample(ours), truth) <= 1.25 * yardstick
    assert_fast_path(ours)


@pytest.mark.gpu
def test_a_new_seed_converts_nothing_and_the_card_holds_only_the_copy(monkeypatch):
    stock = with_lora(model(3))
    sample(stock)
    ours = moded(stock, "8bit")
    sample(ours)
    monkeypatch.setattr(copies, "_convert", lambda *_: pytest.fail("a layer was converted again"))
    loaded = watching(ours, lambda: was_loaded(stock.model.diffusion_model.get_submodule(LAYER)))
    sample(ours, seed=2)
    assert last_status(ours)["graphs"]["captures"] == 0
    assert set(loaded) == {False}


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["fast", "8bit"])
@pytest.mark.parametrize("file", ["bf16", "fp8", "int8_convrot"])
def test_modulation_leaves_the_card_only_when_it_must_and_changes_no_bit(monkeypatch, file, mode):
    roomy, tight = (moded(with_lora(model(3, format=file), targets=MODULATION), mode) for _ in range(2))
    if not roomy.is_dynamic():
        pytest.skip("needs dynamic VRAM")
    monkeypatch.setattr(memory, "vram_budget", lambda device: 2**40)
    loaded = watching(roomy, lambda: was_loaded(roomy.model.diffusion_model.transformer_blocks[0].img_mod[1]))
    expected = sample(roomy)
    assert loaded[-1]
    monkeypatch.setattr(memory, "vram_budget", lambda device: 0)
    blocks = tight.model.diffusion_model.transformer_blocks
    loaded = watching(tight, lambda: any(was_loaded(block.img_mod[1]) for block in blocks))
    assert torch.equal(sample(tight), expected)
    assert_fast_path(tight)
    assert set(loaded) == {False}
    assert "off the card" in last_status(tight)["notes"][0]
