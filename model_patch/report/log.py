"""Fallbacks in ComfyUI's log."""

import logging

LOG = logging.getLogger(__name__)

_logged: set[str] = set()


def warn_once(reason: str, message: str) -> None:
    """One reason may make many features fall back, at every prompt."""
    if reason not in _logged:
        _logged.add(reason)
        LOG.warning("Qwen Fast: %s", message)
