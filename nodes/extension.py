"""The list of nodes that ComfyUI registers."""

from comfy_api.latest import ComfyExtension, io

from .kernel_status import QwenKernelStatus
from .loader import QwenFastLoader
from .sampler import QwenFastSampler
from .speed_mode import QwenSpeedMode


class QwenFastExtension(ComfyExtension):  # type: ignore[misc]
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [QwenFastLoader, QwenSpeedMode, QwenFastSampler, QwenKernelStatus]
