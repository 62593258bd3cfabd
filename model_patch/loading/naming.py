"""Pick the transformer out of a file that may also hold an EMA copy, a LoRA, a text encoder or a VAE."""

import re
from collections.abc import Collection
from pathlib import Path

import comfy.model_detection

from .errors import CheckpointError, abridged

_BLOCK_WEIGHT = re.compile(r"(?P<prefix>.*\.|)transformer_blocks\.\d+\.(?:img_mlp|img_mod|txt_mod)\..*weight$")
_LORA = re.compile(r"[._](lora|lokr|hada)[._]")
_OLD_FP8_MARKER = "scaled_fp8"


def is_lora(name: str) -> bool:
    return _LORA.search(name) is not None


def prefix(file: Path, names: Collection[str]) -> str:
    """What precedes the transformer's own names. Of several copies, the one that ComfyUI would load."""
    found = _prefixes(names)
    for stock in (comfy.model_detection.unet_prefix_from_state_dict(names), ""):
        if stock in found:
            return str(stock)
    if len(found) > 1:
        raise CheckpointError(file, f"it holds several models ({abridged(sorted(found))}). Save one on its own.")
    return found.pop() if found else ""


def transformer_names(file: Path, names: Collection[str]) -> dict[str, str]:
    """ComfyUI's name for each of the transformer's tensors, by its name in the file."""
    own = prefix(file, names)
    copies = tuple(other for other in _prefixes(names) if not own.startswith(other))
    return {
        name: name.removeprefix(own)
        for name in names
        if name == _OLD_FP8_MARKER or (name.startswith(own) and not name.startswith(copies) and not is_lora(name))
    }


def _prefixes(names: Collection[str]) -> set[str]:
    return {match["prefix"] for name in names if (match := _BLOCK_WEIGHT.match(name)) and not is_lora(name)}
