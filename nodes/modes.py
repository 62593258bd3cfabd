"""Gives a MODEL its mode, or leaves it to stock in a ComfyUI where the fast path does not import."""

from typing import Any

from ..model_patch.settings import Settings
from . import fallback


def with_settings(model: Any, settings: Settings) -> Any:
    from ..model_patch.support import FIX, import_failure

    if reason := import_failure():
        return fallback.with_settings(model, settings, reason, FIX)
    from ..model_patch import attach

    return attach.with_settings(model, settings)


def for_sampling(model: Any) -> Any:
    from ..model_patch.support import import_failure

    if import_failure():
        return model
    from ..model_patch import attach

    return attach.for_sampling(model)
