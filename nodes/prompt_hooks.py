"""Joins ComfyUI's server: handlers for each prompt that arrives, and what it tells of finished ones."""

import asyncio
import json
import sys
import uuid
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from .compat.api import HAS_V3

REPORTS = "/qwen_fast/reports"
HISTORY = ("/history", "/history/{prompt_id}")


def add() -> None:
    """Adds nothing without a server, or a second time."""
    server = getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)
    if server is None or any(getattr(route, "path", None) == REPORTS for route in server.routes):
        return

    async def reports(request: Any) -> Any:
        from aiohttp import web

        found = await asyncio.to_thread(_reports, server.prompt_queue, request.query.get("prompts", "").split(","))
        return web.json_response(found, headers={"Cache-Control": "no-store"})

    server.routes.get(REPORTS)(reports)
    if HAS_V3:
        from aiohttp import web

        from .switch import setting

        server.app.middlewares.extend([setting.remember_request, web.middleware(_history_as_sent)])
        server.add_on_prompt_handler(partial(_apply_switch, server))
    server.add_on_prompt_handler(partial(_keep_prompt, server))


def _apply_switch(server: Any, request: dict[str, Any]) -> dict[str, Any]:
    from .switch import rewrite, setting

    if not _is_well_formed(request):
        return request
    nodes, mode = rewrite.without_switch(request["prompt"]), setting.mode(server)
    return request | {"prompt": nodes if mode == "off" else rewrite.with_switch(nodes, mode)}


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


def _reports(queue: Any, prompt_ids: list[str]) -> dict[str, Any]:
    from . import history

    entries = (queue.get_history(prompt_id, map_function=dict) for prompt_id in prompt_ids)
    return history.reports([entry for found in entries for entry in found.values()])
