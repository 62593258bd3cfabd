"""The benchmark's seeded files. Only one model file exists at a time."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil
import torch

from ..host import SHARED_MEMORY, ToolError, shared_memory_holds
from ..recipe import FORMATS, LORA_RANK, Recipe
from ..seeded import write_lora_file, write_model_file
from ..seeded.formats import size_bound


class Files:
    def __init__(self, blocks: int, scratch: Path | None) -> None:
        self._blocks = blocks
        self._scratch = scratch
        self._folders = ExitStack()
        self._model: Path | None = None
        self._lora: Path | None = None

    def model(self, file: str | Path) -> Path:
        """The user's file, or a seeded one in the format of that name. The server must have let go of the last."""
        name = f"seeded_{file}.safetensors" if isinstance(file, str) and file in FORMATS else None
        if self._model is not None and self._model.name != name:
            self._model.unlink()
            self._model = None
        if name is None:
            if not Path(file).is_file():
                raise ToolError(f"{file} is neither a file nor one of the formats {', '.join(FORMATS)}.")
            return Path(file)
        if self._model is None:
            folder = self._folder(size_bound(Recipe(self._blocks, format=str(file))))
            self._model = write_model_file(folder / name, blocks=self._blocks, format=file)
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

    def _folder(self, size: int) -> Path:
        parent = self._scratch or (SHARED_MEMORY if _fits_in_memory(size) else None)
        return Path(self._folders.enter_context(tempfile.TemporaryDirectory(prefix="qwen-fast-bench-", dir=parent)))


def _fits_in_memory(size: int) -> bool:
    """There has to be room for ComfyUI's pinned copy as well."""
    return shared_memory_holds(size) and bool(psutil.virtual_memory().total > 2.5 * size)
