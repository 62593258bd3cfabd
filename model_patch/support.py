"""Whether the pack can work with this ComfyUI at all. This module imports in any ComfyUI."""

import functools
import importlib
import logging

from .host.version import UPDATE_BOTH, has_loading_functions

LOG = logging.getLogger(__name__)
FIX = UPDATE_BOTH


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
    if reason := import_failure():
        return reason
    if has_loading_functions():
        return None
    reason = "this ComfyUI lacks loading functions that Qwen Fast Loader calls"
    LOG.warning("Qwen Fast: %s, so Load Diffusion Model reads the file. %s", reason, FIX)
    return reason
