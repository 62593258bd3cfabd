"""The pack as a V3 extension."""

from comfy_api.latest import ComfyExtension, io

from . import prompt_hooks, registry, routes
from .switch import inserted


class QwenFastExtension(ComfyExtension):  # type: ignore[misc]
    async def on_load(self) -> None:
        """A script may load nodes without a server. A second copy of the pack must not add the routes again."""
        from server import PromptServer

        server = getattr(PromptServer, "instance", None)
        if server is not None and not routes.are_added(server):
            routes.add(server)
            prompt_hooks.add(server)

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [*registry.NODES, *inserted.NODES]
