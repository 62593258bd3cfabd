"""The list of nodes that ComfyUI registers."""

from .compare import QwenSpeedCompare
from .kernel_status import QwenKernelStatus
from .loader import QwenFastLoader
from .sampler import QwenFastSampler
from .speed_mode import QwenSpeedMode
from .text_encoder import QwenFastTextEncoder
from .vae import QwenFastVAE

NODES = [
    QwenFastLoader,
    QwenSpeedMode,
    QwenFastSampler,
    QwenKernelStatus,
    QwenSpeedCompare,
    QwenFastTextEncoder,
    QwenFastVAE,
]
