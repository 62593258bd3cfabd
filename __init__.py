"""Qwen Fast: faster Qwen-Image sampling in ComfyUI.

The nodes are imported only when ComfyUI asks for them, so the package and its command import without ComfyUI.
"""

import re
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .nodes.extension import QwenFastExtension

__version__ = "0.3.0"

OLDEST_COMFYUI = "0.30.0"
WEB_DIRECTORY = "web"


def comfy_entrypoint() -> "QwenFastExtension":
    from .nodes.extension import QwenFastExtension

    return QwenFastExtension()


def _check_comfyui_version() -> None:
    """ComfyUI logs the error, lists the pack as failed, and starts without it."""
    try:
        from comfyui_version import __version__ as version
    except ImportError:  # from before ComfyUI had this module
        version = ""
    if _numbers(version) < _numbers(OLDEST_COMFYUI):
        raise ImportError(
            f"Qwen Fast needs ComfyUI {OLDEST_COMFYUI} or newer, and this one is {version or 'older'}. "
            "Update ComfyUI, and restart it."
        )


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


if "folder_paths" in sys.modules:  # ComfyUI is importing the pack. An old one would never call `comfy_entrypoint`.
    _check_comfyui_version()
