"""Which ComfyUI a worker runs, and where that keeps what it compiles and tunes."""

import argparse
import shlex
from dataclasses import dataclass
from pathlib import Path

from ..host import comfyui_path

# The folder within the cache for each variable: Triton's, the CUDA driver's and PyTorch's two.
KERNEL_CACHES = {
    "TRITON_CACHE_DIR": "triton",
    "CUDA_CACHE_PATH": "cuda",
    "PYTORCH_KERNEL_CACHE_PATH": "torch",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
}


@dataclass(frozen=True)
class Cache:
    """Triton records its files by their whole paths, so the folder has to keep its own."""

    folder: Path

    @property
    def environment(self) -> dict[str, str]:
        return {variable: str(self.folder / name) for variable, name in KERNEL_CACHES.items()}

    @property
    def user_folder(self) -> Path:
        """ComfyUI's, in which the pack keeps its tuning."""
        return self.folder / "user"

    def create(self) -> None:
        for folder in (self.user_folder, *map(Path, self.environment.values())):
            folder.mkdir(parents=True, exist_ok=True)

    def kernels(self) -> int:
        return len(list(Path(self.environment["TRITON_CACHE_DIR"]).glob("*/*.cubin")))


@dataclass(frozen=True)
class Setup:
    comfyui: Path
    flags: list[str]
    cache: Cache | None

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser, needs_cache: bool) -> None:
        add = parser.add_argument
        add("workflows", type=Path, nargs="+", metavar="WORKFLOW.json", help="in API format; each is run once")
        add("--cache", type=Path, required=needs_cache, metavar="DIR", help="for compiled kernels and the tuning")
        add("--comfyui", type=Path, metavar="DIR", help="the ComfyUI folder; default: $COMFYUI_PATH")
        add("--flags", type=shlex.split, default=[], help="for ComfyUI, such as --flags='--models-directory /models'")

    @classmethod
    def of(cls, options: argparse.Namespace) -> "Setup":
        return cls(comfyui_path(options.comfyui), options.flags, options.cache and Cache(options.cache.absolute()))
