import comfy.model_management
import comfy.sd
import nodes
import pytest
import safetensors.torch
import torch

from qwen_fast.tools import seeded
from qwen_fast.tools.seeded import FORMATS, PROFILES, Recipe, seeded_conditioning, seeded_latent, seeded_model
from qwen_fast.tools.seeded.formats import size_bound

FP16_MAX = 65504


@pytest.fixture(autouse=True)
def as_in_a_node():
    with torch.inference_mode():
        yield
        comfy.model_management.unload_all_models()


def sample(model, positive=None, steps=1):
    positive = positive or seeded_conditioning(6)
    latent = seeded_latent(64, 64)
    return nodes.common_ksampler(model, 1, steps, 1.0, "euler", "simple", positive, positive, latent)[0]["samples"]


def distance(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def record(model, name, read):
    """Collects `read(inputs, output)` from each call of a module."""
    seen = []
    module = model.model.diffusion_model.get_submodule(name)
    module.register_forward_hook(lambda _, inputs, output: seen.append(read(inputs, output)))
    return seen


@pytest.mark.parametrize("format", FORMATS[1:])
def test_every_format_holds_the_bf16_model(format, caplog):
    assert 0 < distance(sample(seeded_model(heads=2, format=format)), sample(seeded_model(heads=2))) < 0.15
    assert "unet missing" not in caplog.text
    assert "unet unexpected" not in caplog.text


def test_int8_is_rotated_as_comfyui_expects():
    def weight(format):
        return seeded_model(1, 2, format=format).model.diffusion_model.transformer_blocks[0].attn.to_q.weight

    assert distance(weight("int8_convrot").dequantize(), weight("bf16")) < 0.01


def test_mixed_files_have_every_kind_of_layer():
    block = seeded_model(1, 2, format="fp8_mixed").model.diffusion_model.transformer_blocks[0]
    assert block.attn.to_q.input_scale > 0
    assert block.img_mlp.net[2]._full_precision_mm_config
    assert getattr(block.txt_mlp.net[2], "quant_format", None) is None


def test_a_seed_names_one_model():
    first = sample(seeded_model(heads=1))
    assert torch.equal(sample(seeded_model(heads=1)), first)
    assert not torch.equal(sample(seeded_model(heads=1, seed=1)), first)


@pytest.mark.parametrize("format", ["bf16", "fp8", "fp8_scaled"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_model_computes_in_the_dtype_asked_for(format, dtype, on_gpu):
    if (format, dtype) == ("fp8_scaled", torch.float32) and on_gpu:
        pytest.skip("stock then uses PyTorch's fp8 product, which takes no bias with an fp32 result")
    model = seeded_model(1, 1, format=format, dtype=dtype)
    seen = record(model, "transformer_blocks.0", lambda _, output: output[1].dtype)
    sample(model)
    assert seen == [dtype]


def test_comfyui_can_reload_the_model():
    model = seeded_model(1, 1)
    copy = model.clone(disable_dynamic=True, force_deepcopy=True)
    assert copy.model is not model.model
    assert torch.equal(sample(copy), sample(model))


@pytest.mark.gpu
def test_dynamic_vram_applies_where_the_host_has_it():
    from comfy.cli_args import args, enables_dynamic_vram

    assert seeded_model(1, 1).is_dynamic() == enables_dynamic_vram()
    assert torch.cuda.get_allocator_backend() == ("native" if args.disable_cuda_malloc else "cudaMallocAsync")


@pytest.mark.parametrize(
    ("options", "method"),
    [
        ({}, "index"),
        ({"layered": True}, "negative_index"),
        ({"default_ref_method": "index_timestep_zero"}, "index_timestep_zero"),
    ],
)
def test_edit_models_follow_their_references(options, method):
    model = seeded_model(1, 1, **options)
    assert model.model.diffusion_model.default_ref_method == method
    assert distance(sample(model, seeded_conditioning(6, references=[(48, 32)])), sample(model)) > 1e-3


def test_masked_tokens_do_not_count():
    model = seeded_model(1, 1, dtype=torch.float32)
    padded = seeded_conditioning(9, masked=3)
    assert distance(sample(model, padded), sample(model, [[padded[0][0][:, :6], {}]])) < 1e-4


@pytest.mark.parametrize("profile", PROFILES)
def test_sixty_blocks_do_not_amplify_rounding(profile):
    low, high = (sample(seeded_model(60, 1, profile=profile, dtype=d)) for d in (torch.bfloat16, torch.float32))
    assert distance(low, high) < 0.1


@pytest.mark.parametrize(("blocks", "format"), [(2, "bf16"), (2, "fp8"), (12, "bf16")])
def test_real_range_has_the_trained_models_extremes(blocks, format):
    model = seeded_model(blocks, 2, profile="real_range", format=format, dtype=torch.bfloat16)
    last = f"transformer_blocks.{blocks - 1}"
    residual = record(model, last, lambda _, output: output[1].abs().max())
    values = record(model, f"{last}.attn.to_v", lambda _, output: output.abs().max())
    zero_rows = record(model, "transformer_blocks.0.txt_mlp.net.2", lambda inputs, _: (inputs[0] == 0).all(-1))
    assert sample(model, steps=2).isfinite().all()
    assert 1e7 < residual[0] < 4e7
    assert values[0] > FP16_MAX
    assert zero_rows[0].any()
    assert not zero_rows[0].all()


def test_real_range_breaks_fp16():
    assert not sample(seeded_model(2, 2, profile="real_range", dtype=torch.float16)).isfinite().all()


@pytest.mark.parametrize("style", seeded.STYLES)
def test_loras_reach_their_targets(style):
    model = seeded_model(2, 1)
    lora = seeded.seeded_lora(2, 1, style=style, alpha=4, size=1.0, targets=seeded.TEXT_QKV + seeded.MODULATION)
    patched, _ = comfy.sd.load_lora_for_models(model, None, lora, 1.0, 0)
    assert len(patched.patches) == 2 * 5
    assert 0.02 < distance(sample(patched), sample(model)) < 1


@pytest.mark.parametrize("format", [*FORMATS, "nvfp4_mixed"])
def test_files_hold_what_the_state_dict_holds(format, tmp_path):
    fields = {"blocks": 2, "heads": 2, "format": format, "default_ref_method": "index_timestep_zero"}
    written = safetensors.torch.load_file(seeded.write_model_file(tmp_path / "model.safetensors", **fields))
    expected = seeded.seeded_state_dict(Recipe(**fields))
    assert {k: (v.shape, v.dtype) for k, v in written.items()} == {k: (v.shape, v.dtype) for k, v in expected.items()}
    if not torch.cuda.is_available():  # a GPU draws other numbers
        assert all(torch.equal(written[name].float(), expected[name].float()) for name in expected)
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]


def test_the_full_model_has_the_published_size():
    assert size_bound(Recipe()) == pytest.approx(40.9e9, rel=0.01)
    assert size_bound(Recipe(format="fp8")) == pytest.approx(20.4e9, rel=0.01)


def test_the_vae_decodes_a_picture(tmp_path):
    weights = safetensors.torch.load_file(seeded.write_vae_file(tmp_path / "vae.safetensors", width=8))
    picture = comfy.sd.VAE(sd=weights).decode(seeded_latent(32, 32)["samples"])
    assert picture.shape[-3:] == (32, 32, 3)
    assert picture.std() > 0.01
