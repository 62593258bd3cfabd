"""The benchmark's seeded files. Only one model file exists at a time."""

import importlib.util
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil
import torch

from ..host import SHARED_MEMORY, ToolError, shared_memory_holds
from ..recipe import FORMATS, GGUF_FORMATS, KITCHEN_FORMATS, LORA_RANK, Recipe
from ..seeded import write_lora_file, write_model_file
from ..seeded.formats import size_bound

NAMES = {format: f"seeded_{format}.safetensors" for format in FORMATS + KITCHEN_FORMATS}
NAMES |= {format: f"seeded_{format}.gguf" for format in GGUF_FORMATS}


class Files:
    def __init__(self, blocks: int, scratch: Path | None) -> None:
        self._blocks = blocks
        self._scratch = scratch
        self._folders = ExitStack()
        self._model: Path | None = None
        self._lora: Path | None = None

    def model(self, file: str | Path) -> Path:
        """The user's file, or a seeded one in the format of that name. The server must have let go of the last."""
        name = NAMES.get(file) if isinstance(file, str) else None
        if self._model is not None and self._model.name != name:
            self._model.unlink()
            self._model = None
        if name is None:
            if not Path(file).is_file():
                raise ToolError(f"{file} is neither a file nor one of the formats {', '.join(NAMES)}.")
            return Path(file)
        if self._model is None:
            self._model = self._write(name, str(file))
            torch.cuda.empty_cache()
        return self._model

    def lora(self) -> Path:
        if self._lora is None:
            folder = self._folder(size_bound(Recipe(self._blocks)) // 40)
            self._lora = write_lora_file(folder / "seeded_lora.safetensors", self._blocks, rank=LORA_RANK)
            torch.cuda.empty_cache()
        return self._lora

    def close(self) -> None:
        self._folders.close()

    def _write(self, name: str, format: str) -> Path:
        if format not in GGUF_FORMATS:
            folder = self._folder(size_bound(Recipe(self._blocks, format=format)))
            return write_model_file(folder / name, blocks=self._blocks, format=format)
        if importlib.util.find_spec("gguf") is None:
            raise ToolError(f"The format {format} needs the gguf package in {sys.executable}.")
        from ..seeded.gguf_files import gguf_size, write_gguf_file

        recipe, types = Recipe(self._blocks), [GGUF_FORMATS[format]]
        return write_gguf_file(self._folder(gguf_size(recipe, types)) / name, recipe, types)

    def _folder(self, size: int) -> Path:
        parent = self._scratch or (SHARED_MEMORY if _fits_in_memory(size) else None)
        return Path(self._folders.enter_context(tempfile.TemporaryDirectory(prefix="qwen-fast-bench-", dir=parent)))


def _fits_in_memory(size: int) -> bool:
    """There has to be room for ComfyUI's pinned copy as well."""
    return shared_memory_holds(size) and bool(psutil.virtual_memory().total > 2.5 * size)
