"""Reads the switch from the settings of whoever is sending a prompt."""

import logging
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from aiohttp import web

from ...model_patch.settings import MODES

LOG = logging.getLogger(__name__)
NAME = "QwenFast.Mode"

_request: ContextVar[Any] = ContextVar("request", default=None)


@web.middleware
async def remember_request(request: Any, handler: Callable[[Any], Awaitable[Any]]) -> Any:
    """A prompt handler is not given the request, and with --multi-user only that tells whose settings count."""
    _request.set(request)
    return await handler(request)


def mode(server: Any) -> str:
    request = _request.get()
    try:
        chosen = None if request is None else server.user_manager.settings.get_settings(request).get(NAME)
    except web.HTTPUnauthorized:  # no such user, and so no settings
        return "off"
    if chosen is None or chosen in MODES:
        return chosen or "off"
    LOG.warning(
        "Qwen Fast: the setting %s is %r, so it counts as off. Choose one of: %s.", NAME, chosen, ", ".join(MODES)
    )
    return "off"
