"""Plain LoRAs stay beside 8-bit weights. Each test is one of the ways to lose or double one."""

import gc
import weakref

import comfy.lora
import comfy.model_management
import comfy.sd
import nodes
import pytest
import torch
from comfy.patcher_extension import WrappersMP
from kernel_cases import ON_GPU, error
from models21 import seeded_conditioning21, seeded_latent21, seeded_model21, with_seeded_lora21
from offloading import room_for
from sampling import BRIEF, HALF, HEADS, assert_fast_path, moded, model, sample, states

from qwen_fast.model_patch.host import memory
from qwen_fast.model_patch.linear import copies, lora_factors
from qwen_fast.model_patch.status import last_status
from qwen_fast.tools.seeded import ATTENTION, MLP, MODULATION, TEXT_QKV, seeded_lora
from qwen_fast.tools.seeded.weights import normal

pytestmark = pytest.mark.kernels
gpu = pytest.mark.gpu
BLOCKS = 3 if ON_GPU else 1
EVERYWHERE = ATTENTION + MLP + MODULATION
STEP = BRIEF if ON_GPU else BRIEF | {"steps": 1}
CASES = [("fp8", "fast"), ("fp8", "8bit"), ("fp8_scaled", "fast"), ("int8_convrot", "fast"), ("bf16", "8bit")]
every_case = pytest.mark.parametrize(("file", "mode"), CASES)


def weights(**options):
    return seeded_lora(BLOCKS, HEADS, **{"targets": EVERYWHERE, "size": 0.3} | options)


def tune(patcher, *stack):
    for lora, strength in stack:
        patcher = comfy.sd.load_lora_for_models(patcher, None, lora, strength, 0)[0]
    return patcher


def outside_the_blocks():
    width, name = 128 * HEADS, "diffusion_model.proj_out"
    down, up = normal("down", (4, width), 0) * width**-0.5, normal("up", (64, 4), 0) * 0.2
    return {f"{name}.lora_down.weight": down, f"{name}.lora_up.weight": up}


def in_fp32(file):
    """The file's own weights, where a LoRA is added and every product taken in fp32."""
    wide = model(BLOCKS, dtype=torch.float32)
    for name, value in model(BLOCKS, format=file).model.named_parameters():
        wide.model.get_parameter(name).copy_(value.dequantize() if hasattr(value, "_qdata") else value)
    return wide


def assert_beside(patcher, graphs=True):
    assert_fast_path(patcher, graphs)
    assert states(patcher)["lora"] == "active"
    assert patcher.model.current_weight_patches_uuid != patcher.patches_uuid
    assert not any(getattr(layer, "weight_function", None) for layer in patcher.model.modules())


@pytest.mark.parametrize(
    ("file", "mode"), [*CASES[::3], *(pytest.param(*c, marks=gpu) for c in (*CASES[1:3], CASES[4]))]
)
def test_stacked_loras_add_what_they_do_in_fp32(file, mode):
    stack = [
        (weights(rank=5), 1.0),
        (weights(rank=20, alpha=40, seed=1, style="peft"), -0.4),
        (outside_the_blocks(), 1),
    ]
    stock, wide = model(BLOCKS, format=file), in_fp32(file)
    truth = sample(tune(wide, *stack), **STEP) - sample(wide, **STEP)
    ours = moded(tune(stock, *stack), mode)
    effect = sample(ours, **STEP)
    assert_beside(ours, graphs=ON_GPU)
    effect = effect - sample(moded(stock, mode), **STEP)
    assert ((effect * truth).sum() / truth.square().sum()).item() == pytest.approx(1, abs=0.03)
    assert error(effect, truth) < 0.045  # an H200 gives 0.012 to 0.034


@gpu
@pytest.mark.parametrize("targets", [ATTENTION + MLP, MODULATION, TEXT_QKV[:1]], ids=["blocks", "modulation", "text"])
@pytest.mark.parametrize(("file", "mode"), [("fp8", "fast"), ("fp8", "8bit"), ("bf16", "8bit")])
def test_a_lora_adds_no_error(file, mode, targets):
    def truth(*stack):
        return sample(tune(in_fp32(file), *stack), size=(256, 256))

    stack, stock = [(weights(rank=64, size=0.05, targets=targets), 1.0)], model(BLOCKS, format=file)
    without = error(sample(moded(stock, mode), size=(256, 256)), truth())
    ours = moded(tune(stock, *stack), mode, strict=True)
    found = error(sample(ours, size=(256, 256)), truth(*stack))
    print(f"error {found:.4f}, and {without:.4f} without the LoRA")
    assert found <= 1.1 * without
    assert_beside(ours)


@pytest.mark.parametrize(("file", "mode"), [CASES[4], *(pytest.param(*case, marks=gpu) for case in CASES[:4])])
def test_a_new_strength_bakes_converts_and_captures_nothing(monkeypatch, file, mode):
    lora, stock, job = weights(), model(BLOCKS, format=file), BRIEF if ON_GPU else BRIEF | {"steps": 3}
    expected = sample(moded(tune(model(BLOCKS, format=file), (lora, -0.5)), mode, cuda_graphs=False), **job)
    sample(moded(tune(stock, (lora, 1.0)), mode), **job)
    gc.collect()  # ComfyUI drops the last strength's MODEL before it runs the next
    monkeypatch.setattr(copies, "_convert", lambda *_: pytest.fail("a layer was converted again"))
    monkeypatch.setattr(comfy.lora, "calculate_weight", lambda *_, **__: pytest.fail("a LoRA was baked"))
    ours = moded(tune(stock, (lora, -0.5)), mode)
    assert torch.equal(sample(ours, **job), expected)
    assert last_status(ours)["graphs"]["captures"] == 0
    assert_beside(ours)


@pytest.mark.parametrize(("file", "mode"), [CASES[0], *(pytest.param(*case, marks=gpu) for case in CASES[1:])])
def test_stock_siblings_and_evictions_neither_lose_nor_double_it(file, mode):
    stock = model(BLOCKS, format=file)
    tuned = tune(stock, (weights(), 1.0))
    ours, patches = moded(tuned, mode), dict(tuned.patches)

    def warm(patcher):
        return [sample(patcher, **STEP) for _ in range(2)][-1]  # stock's first call with a LoRA differs from its later

    plain, baked, first = warm(stock), warm(tuned), sample(ours, **STEP)
    for sibling, expected in ((stock, plain), (tuned, baked)):
        assert torch.equal(warm(sibling), expected)
        assert torch.equal(sample(ours, **STEP), first)
    for evict in (
        lambda: memory.loaded_patchers(ours.load_device)[0].partially_unload(ours.offload_device, 1e32),
        comfy.model_management.unload_all_models,
    )[: 2 if ON_GPU else 1]:
        evict()
        assert torch.equal(sample(ours, **STEP), first)
    assert_beside(ours, graphs=ON_GPU)
    assert tuned.patches == ours.patches == patches


@pytest.mark.parametrize(("file", "mode"), [CASES[0], *(pytest.param(*case, marks=gpu) for case in CASES[1:])])
@pytest.mark.parametrize("hooked", ["img_norm1", "img_mlp.net.2"], ids=["block", "layer"])
def test_what_falls_back_within_the_run_keeps_its_lora(file, mode, hooked):
    stock, job, forwards = model(BLOCKS, format=file), BRIEF | {"steps": 2}, []
    ours = moded(tune(stock, (weights(), 1.0)), mode)
    truth = sample(tune(in_fp32(file), (weights(), 1.0)), **job)

    def hook_after_the_first_forward(executor, *args, **kwargs):
        if forwards:
            comfy.model_management.load_models_gpu(comfy.model_management.loaded_models(only_currently_used=True))
            executor.class_obj.transformer_blocks[-1].get_submodule(hooked).register_forward_hook(lambda *_: None)
        forwards.append(None)
        return executor(*args, **kwargs)

    undisturbed = sample(ours, **job) if ON_GPU else truth
    ours.add_wrapper(WrappersMP.DIFFUSION_MODEL, hook_after_the_first_forward)
    assert error(sample(ours, **job), undisturbed) < error(sample(stock, **job), truth) / 6
    assert last_status(ours)["blocks"]["stock"] == (hooked == "img_norm1")


def test_another_pack_s_weight_function_does_not_displace_it():
    def replace_functions(apply_model, call):
        for block in tuned.model.diffusion_model.transformer_blocks:
            for layer in (block.img_mod[1], block.attn.to_v, block.img_mlp.net[2]):
                layer.weight_function = [torch.clone]
        return apply_model(call["input"], call["timestep"], **call["c"])

    tuned, wide = tune(model(BLOCKS, format="fp8"), (weights(), 1.0)), in_fp32("fp8")
    tuned.set_model_unet_function_wrapper(replace_functions)
    ours, truth = moded(tuned), sample(tune(wide, (weights(), 1.0)), **STEP)
    assert error(sample(ours, **STEP), truth) < error(sample(wide, **STEP), truth) / 10
    assert states(ours)["lora"] == "active"


@gpu
@every_case
def test_neither_free_vram_nor_the_factors_place_changes_a_bit(monkeypatch, file, mode):
    def fresh():
        return moded(tune(model(BLOCKS, format=file), (weights(), 1.0)), mode)

    expected = sample(fresh())
    monkeypatch.setattr(lora_factors, "LARGEST_SHARE", 2**50)
    ours = fresh()
    assert torch.equal(sample(ours), expected)
    assert_beside(ours, graphs=False)
    monkeypatch.undo()
    monkeypatch.setattr(memory, "vram_budget", lambda device: 2**30)
    with room_for(0.5):
        assert torch.equal(sample(fresh()), expected)


@pytest.mark.parametrize(("file", "mode"), [("int8_convrot", "fast"), pytest.param("bf16", "8bit", marks=gpu)])
def test_qwen_image_21_with_a_lora_on_half_of_a_layer(file, mode):
    def run(patcher):
        prompt, latent = seeded_conditioning21(5, 0), seeded_latent21(64, 32)
        return nodes.common_ksampler(patcher, 1, 1, 1.0, "euler", "simple", prompt, prompt, latent)[0]["samples"]

    def tuned(patcher):
        return with_seeded_lora21(patcher, targets=["img_mlp.proj", "attn.to_k"], size=0.5)

    wide, stock = (seeded_model21(BLOCKS, dtype=torch.float32), seeded_model21(BLOCKS, dtype=HALF, format=file))
    truth, ours = run(tuned(wide)) - run(wide), moded(tuned(stock), mode)
    effect = run(ours)
    assert_beside(ours, graphs=False)
    effect = effect - run(moded(stock, mode))
    assert ((effect * truth).sum() / truth.square().sum()).item() == pytest.approx(1, abs=0.05)


@gpu
def test_a_layer_with_another_adapter_keeps_all_its_patches_and_its_copy(monkeypatch):
    lokr, lora = weights(style="lokr", targets=MLP), weights(targets=ATTENTION)
    stock, wide = model(BLOCKS, format="fp8"), in_fp32("fp8")
    for stack in ([(lora, 1.0), (lokr, 1.0), (weights(targets=MLP), 0.5)], [(lora, 1.0), (lokr, 1.0)]):
        ours = moded(tune(stock, *stack), "8bit")
        truth = sample(tune(wide, *stack))
        assert error(sample(ours), truth) < error(sample(wide), truth) / 3
        assert_beside(ours)
    monkeypatch.setattr(copies, "_convert", lambda *_: pytest.fail("a layer was converted again"))
    sample(moded(tune(stock, (lora, 0.5), (lokr, 1.0)), "8bit"))


@gpu
def test_the_model_is_freed_with_its_last_clone():
    ours = moded(tune(model(BLOCKS), (weights(), 1.0)), "8bit")
    sample(ours)
    modules = weakref.ref(ours.model)
    del ours
    gc.collect()
    assert modules() is None
