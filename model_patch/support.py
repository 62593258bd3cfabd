"""Whether the pack can work with this ComfyUI at all. This module imports in any ComfyUI."""

import functools
import importlib
import inspect
import logging

LOG = logging.getLogger(__name__)
FIX = "Update both ComfyUI and Qwen Fast."


@functools.cache
def import_failure() -> str | None:
    """Why the fast path does not import, if so. The nodes then run stock."""
    try:
        importlib.import_module(".attach", __package__)
    except Exception as error:  # A ComfyUI of another age raises more than ImportError.
        reason = f"Qwen Fast does not fit this ComfyUI ({type(error).__name__}: {error})"
        LOG.warning("%s, so stock runs. %s", reason, FIX, exc_info=True)
        return reason
    return None


@functools.cache
def loader_failure() -> str | None:
    """Why Qwen Fast Loader has to leave files to Load Diffusion Model, if so."""
    import comfy.sd
    import comfy.utils

    if reason := import_failure():
        return reason
    build = getattr(comfy.sd, "load_diffusion_model_state_dict", None)
    takes = inspect.signature(build).parameters.keys() if build else set()
    if hasattr(comfy.utils, "convert_old_quants") and takes >= {"metadata", "disable_dynamic"}:
        return None
    reason = "this ComfyUI lacks loading functions that Qwen Fast Loader calls"
    LOG.warning("Qwen Fast: %s, so Load Diffusion Model reads the file. %s", reason, FIX)
    return reason
