"""Models that come from ComfyUI's other nodes: all-in-one files, pruned files, merges, and what they save."""

import comfy.model_management
import comfy.supported_models
import pytest
import torch
from comfy_extras.nodes_model_merging import ModelMergeSimple, ModelSave
from comparing import follow_stock, narrow
from safetensors.torch import load_file
from sampling import CONTEXT, HEADS, assert_fast_path, moded, sample
from stock_nodes import FILE_DTYPE, model_path, node, outputs, saved, with_lora

from qwen_fast.model_patch.loading import layout
from qwen_fast.model_patch.status import last_status
from qwen_fast.tools.seeded import Recipe, seeded_state_dict, write_vae_file


@pytest.fixture(autouse=True)
def _narrow_files(monkeypatch):
    """ComfyUI's loaders assume the full width, and would choose their own type to compute in."""
    shape = {"num_attention_heads": HEADS, "joint_attention_dim": CONTEXT}
    monkeypatch.setattr(comfy.supported_models.QwenImage, "unet_extra_config", shape)
    monkeypatch.setattr(comfy.model_management, "unet_dtype", lambda *args, **kwargs: FILE_DTYPE)
    monkeypatch.setattr(comfy.model_management, "unet_manual_cast", lambda *args, **kwargs: None)


def weights(blocks=2):
    return seeded_state_dict(Recipe(blocks, HEADS, CONTEXT))


def loaded(name, tensors):
    return node("UNETLoader", unet_name=saved("diffusion_models", name, tensors), weight_dtype="default")


def test_load_checkpoint_on_an_all_in_one_file():
    vae = load_file(write_vae_file(model_path("vae", "all_in_one"), width=16))
    parts = {"model.diffusion_model.": weights(), "vae.": vae}
    tensors = {prefix + name: tensor for prefix, part in parts.items() for name, tensor in part.items()}
    model, _, vae = outputs("CheckpointLoaderSimple", ckpt_name=saved("checkpoints", "all_in_one", tensors))
    latent = follow_stock(model)
    assert torch.equal(latent, sample(loaded("apart", weights())))
    assert vae.latent_channels == latent.shape[1]


def test_a_model_with_a_block_pruned():
    whole = weights(3)
    kept = {name.replace("blocks.2.", "blocks.1."): tensor for name, tensor in whole.items() if "blocks.1." not in name}
    model = loaded("pruned", kept)
    follow_stock(model, unlike=sample(loaded("unpruned", whole)))
    ours = moded(model)
    sample(ours, steps=1, cfg=1.0)
    assert last_status(ours)["blocks"]["pack"] == 2


@pytest.mark.parametrize("mode", ["exact", "fast", "8bit"])
def test_zeros_for_the_last_blocks_unused_text_layers_change_nothing(mode):
    """Qwen Fast Loader puts them in for layers that were pruned."""
    needed = layout.never_zero(weights())
    unused = {name for name in weights() if name.endswith(".weight") and name not in needed}
    assert len(unused) == 5
    zeroed = {name: tensor * (name not in unused) for name, tensor in weights().items()}
    ours = moded(loaded("zeroed", zeroed), mode)
    assert torch.equal(sample(ours), sample(moded(loaded("apart", weights()), mode)))
    assert_fast_path(ours)


def test_a_merge_of_two_models():
    first = narrow()
    (merged,) = ModelMergeSimple().merge(first, narrow(seed=1), 0.5)
    expected = follow_stock(merged, unlike=sample(first))
    (ours,) = ModelMergeSimple().merge(moded(narrow(), "exact"), moded(narrow(seed=1)), 0.5)
    assert torch.equal(sample(ours), expected)
    assert_fast_path(ours)


@pytest.mark.parametrize("mode", ["fast", "8bit"])
def test_saving_after_a_run_writes_stocks_weights(tmp_path, mode):
    def save(model, name):
        saver = ModelSave()
        saver.output_dir = str(tmp_path)
        sample(model)
        saver.save(model, name)
        return load_file(next(tmp_path.glob(f"{name}_*")))

    ours = moded(with_lora(narrow()), mode)
    torch.testing.assert_close(save(ours, "ours"), save(with_lora(narrow()), "stock"), rtol=0, atol=0)
    assert_fast_path(ours)
