"""Narrow seeded GGUF files, loaded by the real loader if `QWEN_FAST_GGUF_LOADER` names it, else by its imitation."""

import functools
import importlib
import importlib.util
import sys
import uuid
from pathlib import Path
from unittest.mock import patch

import comfy.model_base
import comfy.model_management
import comfy.sd
import folder_paths
import pytest
import torch
from sampling import CONTEXT, HALF, HEADS

pytest.importorskip("gguf")

from models21 import NARROW_CONTEXT, loading21

from qwen_fast.tools.host import gguf_loader_path
from qwen_fast.tools.recipe import Recipe
from qwen_fast.tools.recipe21 import Recipe21
from qwen_fast.tools.seeded import ATTENTION, MLP, MODULATION, seeded_lora
from qwen_fast.tools.seeded.gguf_files import write_gguf, write_gguf_file
from qwen_fast.tools.seeded.model import loading_narrow
from qwen_fast.tools.seeded.qwen_image21.weights import source_weights

# One for each of a block's 14 layers, so that blocks are alike and share a first-use check.
MIXED = ("Q4_K", "Q6_K", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q5_K", "BF16", "F16", "F32", "Q4_K")


@functools.cache
def loader_node():
    folder = gguf_loader_path()
    if folder is None:
        return importlib.import_module("qwen_fast.tools.seeded.gguf_loader").UnetLoaderGGUF
    spec = importlib.util.spec_from_file_location("real_gguf_loader", folder / "__init__.py")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.NODE_CLASS_MAPPINGS["UnetLoaderGGUF"]


def _new_path():
    return Path(folder_paths.get_folder_paths("diffusion_models")[-1]) / f"{uuid.uuid4().hex}.gguf"


def _load(path, dtype):
    """Under dynamic VRAM the norms are the file's own F32 tensors, so here they are on any machine."""
    load = comfy.model_base.BaseModel.load_model_weights
    assigned = patch.object(comfy.model_base.BaseModel, "load_model_weights", lambda *args, assign: load(*args, True))
    with assigned, patch.object(comfy.model_management, "unet_dtype", lambda **_: dtype):
        return loader_node()().load_unet(path.name)[0]


@functools.cache
def _file(recipe, types, vectors):
    return write_gguf_file(_new_path(), recipe, types, vectors)


@torch.inference_mode()
def gguf_model(blocks=2, types=MIXED, dtype=HALF, vectors="F32"):
    recipe = Recipe(blocks, HEADS, CONTEXT)
    with loading_narrow(recipe, dtype):
        return _load(_file(recipe, tuple(types), vectors), dtype)


@torch.inference_mode()
def gguf_model21(blocks=2, types=MIXED[:6], dtype=HALF):
    recipe = Recipe21(blocks, HEADS, NARROW_CONTEXT)
    weights = dict(source_weights(recipe))
    path = write_gguf(_new_path(), {name: w.shape for name, w in weights.items()}, weights.items(), types)
    with loading21(recipe, dtype):
        patcher = _load(path, dtype)
    patcher.model.recipe = recipe
    return patcher


def with_lora(patcher, strength=1.0, targets=ATTENTION + MLP + MODULATION, **options):
    blocks = len(patcher.model.diffusion_model.transformer_blocks)
    weights = seeded_lora(blocks, HEADS, targets=targets, size=0.6, **options)
    return comfy.sd.load_lora_for_models(patcher, None, weights, strength, 0)[0]
