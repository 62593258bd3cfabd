"""The pack's HTTP routes: `GET /qwen_fast/status`, and its own files where ComfyUI cannot serve them."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

Handler = Callable[[Any], Awaitable[Any]]
PACK = Path(__file__).parents[1]  # not resolved: ComfyUI knows a linked pack by the link's name
FOLDERS = {"extensions": "web", "workflow_templates": "example_workflows"}


def add() -> None:
    """Adds nothing without a server, or a second time: aiohttp would refuse to start with a route given twice."""
    server = getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)
    if server is None:
        return
    handlers: dict[str, Handler] = {"/qwen_fast/status": _status}
    if quote(PACK.name) != PACK.name:  # ComfyUI's static routes miss a name with spaces or non-ASCII letters.
        name = "".join(f"\\U{ord(letter):08x}" for letter in PACK.name)
        handlers |= {f"/{start}/{{pack:{name}}}/{{file:.+}}": _files(PACK / end) for start, end in FOLDERS.items()}
    taken = {getattr(route, "path", None) for route in server.routes}
    for path, handler in handlers.items():
        if path not in taken:
            server.routes.get(path)(handler)


async def _status(_request: object) -> Any:
    from aiohttp import web

    from ..model_patch import diagnosis, totals

    # The first call imports the kernels, which would hold up the server's progress messages.
    found = await asyncio.to_thread(diagnosis.diagnose, probe=False)
    found |= {"text": diagnosis.as_text(found), "counters": totals.read()}
    return web.json_response(found, headers={"Cache-Control": "no-store"})


def _files(folder: Path) -> Handler:
    """Serves the files that are in the folder now, and nothing else."""
    listed = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()}

    async def serve(request: Any) -> Any:
        from aiohttp import web

        if request.match_info["file"] not in listed:
            raise web.HTTPNotFound
        return web.FileResponse(listed[request.match_info["file"]])

    return serve
