"""Stops an edit with weights that may or may not be Edit-2511, unless the workflow sets the reference method.

Only a marker in ComfyUI's own files, or a Diffusers config.json, tells 2511 from the earlier models. The wrong method
gives a plausible but oversaturated picture. Without references the method is never read, so such weights do load.
"""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ..host.types import Executor, Patcher

LOG = logging.getLogger(__name__)

_KEY = "qwen_fast_reference_method"
_ADVICE = (
    "Pass both prompts through Edit Model Reference Method, with index_timestep_zero for Edit-2511 or index for Edit "
    "and Edit-2509. Or keep the weights in a folder of their own, with the file names and the config.json that they "
    "have in the model's Diffusers transformer folder."
)


def require_from_workflow(patcher: Patcher, file: Path) -> None:
    """Every clone inherits this, so it holds in each mode and for any sampler."""
    LOG.warning("Qwen Fast: nothing tells whether %s is Edit-2511, which matters for edits only. %s", file, _ADVICE)
    patcher.add_wrapper_with_key(WrappersMP.APPLY_MODEL, _KEY, partial(_apply_model, file))


def _apply_model(file: Path, executor: Executor[object], /, *args: Any, **conds: Any) -> Tensor:
    if conds.get("ref_latents") and conds.get("ref_latents_method") is None:
        raise ValueError(
            "The reference method is unknown: nothing tells whether this model is Edit-2511, and a wrong guess would "
            f"spoil the edit. {_ADVICE}\nFile: {file.name}\nFolder: {file.parent}"
        )
    return executor(*args, **conds)
