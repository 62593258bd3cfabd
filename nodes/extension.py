"""The pack as a V3 extension."""

from comfy_api.latest import ComfyExtension, io

from . import prompt_hooks, registry, routes
from .switch import inserted


class QwenFastExtension(ComfyExtension):  # type: ignore[misc]
    async def on_load(self) -> None:
        routes.add()
        prompt_hooks.add()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [*registry.NODES, *inserted.NODES]
