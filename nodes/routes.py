"""`GET /qwen_fast/status`."""

import asyncio
import sys
from typing import Any

PATH = "/qwen_fast/status"


def add() -> None:
    """Does nothing without a server, or a second time: aiohttp would refuse to start with a route given twice."""
    server = getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)
    if server is not None and not any(getattr(route, "path", None) == PATH for route in server.routes):
        server.routes.get(PATH)(_status)


async def _status(_request: object) -> Any:
    from aiohttp import web

    from ..model_patch import diagnosis

    # The first call imports the kernels, which would hold up the server's progress messages.
    found = await asyncio.to_thread(diagnosis.diagnose, probe=False)
    return web.json_response(found | {"text": diagnosis.as_text(found)}, headers={"Cache-Control": "no-store"})
