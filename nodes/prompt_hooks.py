"""What the pack does to each prompt that arrives at ComfyUI's server, and to the history of finished ones."""

import json
import uuid
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from aiohttp import web

from .switch import setting

HISTORY = ("/history", "/history/{prompt_id}")


def add(server: Any) -> None:
    server.app.middlewares.extend([setting.remember_request, _history_as_sent])
    server.add_on_prompt_handler(partial(_apply_switch, server))
    server.add_on_prompt_handler(partial(_keep_prompt, server))


def _apply_switch(server: Any, request: dict[str, Any]) -> dict[str, Any]:
    from .switch import rewrite

    if not _is_well_formed(request):
        return request
    nodes, mode = rewrite.without_switch(request["prompt"]), setting.mode(server)
    return request | {"prompt": nodes if mode == "off" else rewrite.with_switch(nodes, mode)}


@web.middleware
async def _history_as_sent(request: Any, handler: Callable[[Any], Awaitable[Any]]) -> Any:
    """Clients take an entry of `outputs` for pictures, so the switch's statuses get none of their own."""
    response = await handler(request)
    route = getattr(request.match_info.route.resource, "canonical", "").removeprefix("/api")
    if route in HISTORY and b'"QwenFastSwitch' in (getattr(response, "body", None) or b""):
        from . import history

        entries = json.loads(response.body)
        response.text = json.dumps({prompt_id: history.as_sent(entry) for prompt_id, entry in entries.items()})
    return response


def _keep_prompt(server: Any, request: dict[str, Any]) -> dict[str, Any]:
    """The server would choose the id only after its handlers."""
    from . import history

    history.forget_dropped(server.prompt_queue)
    if _is_well_formed(request) and history.needs_keeping(request["prompt"]):
        if request.get("prompt_id") is None:
            request = request | {"prompt_id": str(uuid.uuid4())}
        history.keep(str(request["prompt_id"]), request["prompt"])
    return request


def _is_well_formed(request: object) -> bool:
    """ComfyUI refuses any other, and says why."""
    nodes = request.get("prompt") if isinstance(request, dict) else None
    return isinstance(nodes, dict) and all(
        isinstance(node, dict) and isinstance(node.get("class_type"), str) and isinstance(node.get("inputs"), dict)
        for node in nodes.values()
    )
