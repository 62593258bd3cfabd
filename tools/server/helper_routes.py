"""Routes that only the benchmark and test servers have. Unlike a node, they run no prompt, so no model is dropped."""

import functools
from typing import Any

from aiohttp import web

from . import address_range
from .ram import PeakRam
from .stopwatch import Stopwatch


def add_routes(server: Any) -> None:
    peaks = functools.cache(PeakRam)

    async def stopwatch(request: web.Request) -> web.Response:
        watch = server.send_sync if isinstance(server.send_sync, Stopwatch) else Stopwatch(server)
        watch.profiler = (await request.json()).get("profiler")
        return web.Response()

    async def limit_addresses(request: web.Request) -> web.Response:
        address_range.limit((await request.json())["bytes"])
        return web.Response()

    async def peak_ram(_: web.Request) -> web.Response:
        return web.json_response(peaks().take())

    server.routes.post("/helpers/peak_ram")(peak_ram)
    server.routes.post("/helpers/stopwatch")(stopwatch)
    server.routes.post("/helpers/address_range")(limit_addresses)
