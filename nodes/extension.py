"""The pack as a V3 extension."""

from comfy_api.latest import ComfyExtension, io

from . import registry, routes


class QwenFastExtension(ComfyExtension):  # type: ignore[misc]
    async def on_load(self) -> None:
        routes.add()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return list(registry.NODES)
