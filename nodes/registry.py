"""The list of nodes that ComfyUI registers."""

from typing import Any

from . import prompt_hooks, routes
from .compare import QwenSpeedCompare
from .kernel_status import QwenKernelStatus
from .loader import QwenFastLoader
from .sampler import QwenFastSampler
from .speed_mode import QwenSpeedMode
from .text_encoder import QwenFastTextEncoder
from .vae import QwenFastVAE

NODES: list[Any] = [
    QwenFastLoader,
    QwenSpeedMode,
    QwenFastSampler,
    QwenKernelStatus,
    QwenSpeedCompare,
    QwenFastTextEncoder,
    QwenFastVAE,
]


def v1_tables() -> dict[str, dict[str, Any]]:
    """V1 has no `on_load`, so this also adds the routes."""
    routes.add()
    prompt_hooks.add()
    schemas = {node: node.define_schema() for node in NODES}
    return {
        "NODE_CLASS_MAPPINGS": {schema.node_id: node for node, schema in schemas.items()},
        "NODE_DISPLAY_NAME_MAPPINGS": {schema.node_id: schema.display_name for schema in schemas.values()},
    }
