"""Chooses the attention back end. A choice that the user made always wins."""

from collections.abc import Callable
from typing import Any

import comfy.ldm.modules.attention
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..kernels.backend import card
from ..kernels.dispatch import Dispatcher
from .host import Options

# Asked for by name, because ComfyUI leaves PyTorch's order with flash first.
CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Attention:
    """One block's attention for one call. `host` is the function that stock would use."""

    def __init__(self, ops: Dispatcher, host: Callable[..., Tensor], module: Any, options: Options) -> None:
        self._ops, self._host, self._heads = ops, host, module.heads
        self._arguments: dict[str, Any] = {"transformer_options": options}
        preferred: nn.Module | None = module._modules.get("comfy_attention")
        if preferred is not None:
            self._arguments["preferred_attention"] = preferred
        self.chosen = (
            host is not comfy.ldm.modules.attention.attention_pytorch
            or "optimized_attention_override" in options
            or getattr(preferred, "function", None) is not None
        )

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        """Takes and returns [B, S, H * D]."""
        q, k, v = (x.unflatten(-1, (self._heads, -1)).transpose(1, 2) for x in (q, k, v))
        if self.chosen:  # foreign code may keep what it is given, and our buffers are about to be reused
            q, k, v = (x.clone(memory_format=torch.contiguous_format) for x in (q, k, v))
        elif mask is None and "attention" not in self._ops.off:
            with sdpa_kernel(CUDNN_FIRST, set_priority=True):
                out = torch.nn.functional.scaled_dot_product_attention(q, k, v)
            self._ops.count("attention")
            return out.transpose(1, 2).flatten(2)
        return self._host(q, k, v, self._heads, mask, skip_reshape=True, **self._arguments)


def reason_to_keep_host(device: torch.device) -> str | None:
    if device.type == "cuda" and card(device).hopper:
        return None
    return "ComfyUI's own back end is kept on this card; cuDNN is measured to be faster on Hopper only"
