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
    if (request := _request.get()) is None:
        return "off"
    try:
        server.user_manager.get_request_user_id(request)
    except KeyError:  # no such user; asking for their settings would log an error
        return "off"
    chosen = server.user_manager.settings.get_settings(request).get(NAME)
    if chosen is None or chosen in MODES:
        return chosen or "off"
    LOG.warning(
        "Qwen Fast: the setting %s is %r, so it counts as off. Choose one of: %s.", NAME, chosen, ", ".join(MODES)
    )
    return "off"
