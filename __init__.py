"""Qwen Fast: faster Qwen-Image sampling in ComfyUI.

The nodes are imported only when ComfyUI asks for them, so the package and its command import without ComfyUI.
"""

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .nodes.extension import QwenFastExtension

__version__ = "0.2.0"

WEB_DIRECTORY = "web"


def comfy_entrypoint() -> "QwenFastExtension":
    from .nodes.extension import QwenFastExtension

    return QwenFastExtension()


def __getattr__(name: str) -> Any:
    """The V1 tables exist only for a ComfyUI that needs them, since they make it ignore `comfy_entrypoint`."""
    if name in ("NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS") and "folder_paths" in sys.modules:
        from .nodes import registry
        from .nodes.compat import api

        if not api.HAS_V3:
            return registry.v1_tables()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
