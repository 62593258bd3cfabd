"""Writes seeded files, all at once. Import it after `start_host`."""

import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import comfy.sd  # noqa: F401 (so that no two threads import ComfyUI's models, whose imports form cycles)
import torch

from .. import recipe
from ..seeded import write_lora_file, write_model_file
from ..seeded.qwen3_vl import write_qwen3_vl_file
from ..seeded.qwen_image21.files import write_lora_file21, write_model_file21
from ..seeded.text_encoder import write_text_encoder_file
from ..seeded.vae import write_vae_file, write_vae_file21
from .files import ENCODERS, LORAS, MODELS, VAES, Seeded

# Building an encoder patches its family's module in ComfyUI.
ENCODER_LOCKS = {is_21: threading.Lock() for is_21 in (False, True)}


def write_files(paths: Mapping[Seeded, Path]) -> None:
    with ThreadPoolExecutor() as pool:
        list(pool.map(_write, paths, paths.values()))
    torch.cuda.empty_cache()


def _write(seeded: Seeded, path: Path) -> None:
    start = time.perf_counter()
    with ENCODER_LOCKS[seeded.is_21] if seeded.folder == ENCODERS else nullcontext():
        (_write_21 if seeded.is_21 else _write_20b)(seeded, path)
    print(f"{path.name}: {path.stat().st_size / 1e9:.1f} GB in {time.perf_counter() - start:.1f} s", flush=True)


def _write_21(seeded: Seeded, path: Path) -> None:
    if seeded.folder == MODELS:
        write_model_file21(path, blocks=seeded.blocks, format=seeded.format)
    elif seeded.folder == LORAS:
        write_lora_file21(path, blocks=seeded.blocks)
    elif seeded.folder == VAES:
        write_vae_file21(path)
    else:
        write_qwen3_vl_file(path, format=seeded.format)


def _write_20b(seeded: Seeded, path: Path) -> None:
    method = "index_timestep_zero" if seeded.edit_2511 else None
    if seeded.format in recipe.GGUF_FORMATS:
        from ..seeded.gguf_files import write_gguf_file  # which needs the optional gguf package

        write_gguf_file(path, recipe.Recipe(seeded.blocks), [recipe.GGUF_FORMATS[seeded.format]])
    elif seeded.folder == MODELS:
        write_model_file(path, blocks=seeded.blocks, format=seeded.format, default_ref_method=method)
    elif seeded.folder == LORAS:
        write_lora_file(path, seeded.blocks, rank=recipe.LORA_RANK)
    elif seeded.folder == VAES:
        write_vae_file(path)
    else:
        write_text_encoder_file(path)
