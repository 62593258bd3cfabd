"""The pack's HTTP routes: its status, the editor's reports, and its own files where ComfyUI cannot serve them."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from aiohttp import web

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
PACK = Path(__file__).parents[1]  # not resolved: ComfyUI knows a linked pack by the link's name
FOLDERS = {"extensions": "web", "workflow_templates": "example_workflows"}
STATUS = "/qwen_fast/status"
NO_STORE = {"Cache-Control": "no-store"}


def add(server: Any) -> None:
    server.routes.get(STATUS)(_status)
    server.routes.get("/qwen_fast/reports")(partial(_reports, server))
    if quote(PACK.name) != PACK.name:  # ComfyUI's static routes miss a name with spaces or non-ASCII letters.
        name = "".join(f"\\U{ord(letter):08x}" for letter in PACK.name)
        for route, folder in FOLDERS.items():
            server.routes.get(f"/{route}/{{pack:{name}}}/{{file:.+}}")(_files(PACK / folder))


def are_added(server: Any) -> bool:
    return any(isinstance(route, web.RouteDef) and route.path == STATUS for route in server.routes)


async def _status(_request: web.Request) -> web.Response:
    from ..model_patch import diagnosis, totals

    # The first call imports the kernels, which would hold up the server's progress messages.
    found = await asyncio.to_thread(diagnosis.diagnose, probe=False)
    found |= {"text": diagnosis.as_text(found), "counters": totals.read()}
    return web.json_response(found, headers=NO_STORE)


async def _reports(server: Any, request: web.Request) -> web.Response:
    from . import history

    found = await asyncio.to_thread(history.reports, server.prompt_queue, request.query.get("prompts", "").split(","))
    return web.json_response(found, headers=NO_STORE)


def _files(folder: Path) -> Handler:
    """Serves the files that are in the folder now, and nothing else."""
    listed = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()}

    async def serve(request: web.Request) -> web.FileResponse:
        if request.match_info["file"] not in listed:
            raise web.HTTPNotFound
        return web.FileResponse(listed[request.match_info["file"]])

    return serve
