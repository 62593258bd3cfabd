"""Routes that only the benchmark and test servers have. Unlike a node, they run no prompt, so no model is dropped."""

from typing import Any

from aiohttp import web

from . import address_range
from .stopwatch import Stopwatch


def add_routes(server: Any) -> None:
    async def stopwatch(request: web.Request) -> web.Response:
        watch = server.send_sync if isinstance(server.send_sync, Stopwatch) else Stopwatch(server)
        watch.profiler = (await request.json()).get("profiler")
        return web.Response()

    async def limit_addresses(request: web.Request) -> web.Response:
        address_range.limit((await request.json())["bytes"])
        return web.Response()

    server.routes.post("/helpers/stopwatch")(stopwatch)
    server.routes.post("/helpers/address_range")(limit_addresses)
