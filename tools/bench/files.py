"""The model files that workflows ask for: found in a models folder, or seeded to match their names."""

import importlib.util
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ...api_workflows.client import Json
from .. import recipe, recipe21
from ..host import ToolError, comfyui_path

MODELS, ENCODERS, VAES, LORAS = "diffusion_models", "text_encoders", "vae", "loras"
FOLDERS = {"unet_name": MODELS, "clip_name": ENCODERS, "vae_name": VAES, "lora_name": LORAS}  # by a loader's input
OLD_FOLDERS = {MODELS: "unet", ENCODERS: "clip"}
# The first that a file's name matches is its format.
FORMATS = {
    r"q4_k.*\.gguf": "gguf_q4_k",
    r"q8_0.*\.gguf": "gguf_q8_0",
    r"\.gguf|svdq|e5m2": "other",
    r"nvfp4.*mixed": "nvfp4_mixed",
    r"nvfp4": "nvfp4",
    r"mxfp8": "mxfp8",
    r"w4a4": "convrot_w4a4",
    r"w4a8": "asym_w4a8_int8",
    r"fp4|int4": "other",
    r"int8": "int8_convrot",
    r"fp8.*mixed": "fp8_mixed",
    r"fp8.*scaled": "fp8_scaled",
    r"fp8": "fp8",
    r"": "bf16",
}


class Wanted(NamedTuple):
    folder: str
    name: str
    is_21: bool


class Seeded(NamedTuple):
    """What decides a seeded file's content. Names that agree in all of it share one file."""

    folder: str
    is_21: bool
    format: str = "bf16"
    blocks: int = 0
    edit_2511: bool = False

    @property
    def file_name(self) -> str:
        family = "2.1" if self.is_21 else "2511" if self.edit_2511 else "20b"
        blocks = f"_{self.blocks}_blocks" if self.blocks else ""
        suffix = "gguf" if self.format in recipe.GGUF_FORMATS else "safetensors"
        return f"seeded_{family}_{self.folder}_{self.format}{blocks}.{suffix}"

    @property
    def most_bytes(self) -> int:
        """Roughly."""
        block = 220e6 if self.is_21 else 340e6
        weights = {MODELS: block * (self.blocks + 1), ENCODERS: 9.5e9, VAES: 0.4e9, LORAS: 8e6 * self.blocks}
        return int(weights[self.folder] * (2 if self.format == "bf16" else 1))


def wanted(workflow: Json) -> list[Wanted]:
    inputs = [item for node in workflow.values() for item in node["inputs"].items()]
    named = [(FOLDERS[name], value) for name, value in inputs if name in FOLDERS and isinstance(value, str)]
    is_21 = any("QwenImage21" in node["class_type"] for node in workflow.values()) or any(
        folder == MODELS and re.search(r"image.?2[._]?1(?!\d)", name.lower()) for folder, name in named
    )
    return [Wanted(folder, name, is_21) for folder, name in named]


def missing(files: Iterable[Wanted], models: Path) -> list[str]:
    def exists(file: Wanted) -> bool:
        return any(
            (models / folder / file.name).is_file() for folder in (file.folder, OLD_FOLDERS.get(file.folder, ""))
        )

    return sorted({f"{file.folder}/{file.name}" for file in files if not exists(file)})


def is_quantised(workflow: Json) -> bool:
    """Whether a diffusion model is, by its file's name or by its loader's `weight_dtype`."""
    loaders = (node["inputs"] for node in workflow.values() if "unet_name" in node["inputs"])
    return any(
        _format(str(inputs["unet_name"])) != "bf16" or inputs.get("weight_dtype", "default") != "default"
        for inputs in loaders
    )


def _format(name: str) -> str:
    return next(format for pattern, format in FORMATS.items() if re.search(pattern, name.lower()))


def seeded_for(file: Wanted, blocks: int | None) -> Seeded:
    """Raises if no seeded file would take the time that the real one does."""
    if Path(file.name).is_absolute() or ".." in Path(file.name).parts:
        raise ToolError(f"{file.name} is not a name within the folder {file.folder}.")
    if file.is_21 and not (comfyui_path() / "comfy" / "ldm" / "qwen_image21").is_dir():
        raise ToolError(f"The ComfyUI in {comfyui_path()} has no Qwen-Image 2.1. Name a newer one in COMFYUI_PATH.")
    blocks = blocks or (recipe21 if file.is_21 else recipe).FULL_BLOCKS
    if file.folder in (VAES, LORAS):
        return Seeded(file.folder, file.is_21, blocks=blocks if file.folder == LORAS else 0)
    format = _format(file.name)
    if file.folder == ENCODERS:
        seeded = Seeded(ENCODERS, file.is_21, "fp8_scaled" if format.startswith("fp8") else format)
        known = ["int8_convrot", "fp8_scaled", "bf16"] if file.is_21 else ["fp8_scaled"]
    else:
        seeded = Seeded(MODELS, file.is_21, format, blocks, edit_2511="2511" in file.name)
        gguf = recipe.GGUF_FORMATS if importlib.util.find_spec("gguf") else {}
        known = [*(recipe21.FORMATS if file.is_21 else (*recipe.FORMATS, *gguf)), *recipe.KITCHEN_FORMATS]
    if seeded.format not in known:
        raise ToolError(f"{file.name} can be seeded only as {', '.join(known)}. Give the real file with --models.")
    return seeded
