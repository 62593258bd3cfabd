"""Qwen Fast: faster Qwen-Image sampling in ComfyUI."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .nodes.extension import QwenFastExtension


def comfy_entrypoint() -> "QwenFastExtension":
    # Imported here so that the package, and with it the `qwen-fast` command, imports without ComfyUI.
    from .nodes.extension import QwenFastExtension

    return QwenFastExtension()
