"""Chooses the attention back end. A choice that the user made always wins."""

from collections.abc import Callable
from typing import Any

import comfy.ldm.modules.attention
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...kernels.attention import attention
from ..host.version import Options
from .context import Plan

# Asked for by name, because ComfyUI leaves PyTorch's order with flash first.
CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
LONGEST_UNPLANNED = 9000  # beyond this, one forward on our kernel loses more than cuDNN's planning takes


class Attention:
    """Attention over fixed [B, S, H * D] buffers. `host` is the function that stock would call."""

    def __init__(
        self, plan: Plan, host: Callable[..., Tensor], heads: int, options: Options, qkv_out: tuple[Tensor, ...]
    ) -> None:
        self._plan, self._host, self._heads, self._options = plan, host, heads, options
        self._q, self._k, self._v, self._out = qkv_out
        *self._by_head, self._out_by_head = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in qkv_out)
        self._shape = (*self._q.shape, self._k.shape[1])
        self.chosen = (
            host is not comfy.ldm.modules.attention.attention_pytorch or "optimized_attention_override" in options
        )

    def __call__(self, module: Any, last_block: bool, mask: Tensor | None = None) -> None:
        """cuDNN keeps the CPU busy for 40 ms or more at each new length, while the card would have nothing to do.

        So a run's first forward uses our kernel up to its last block, and cuDNN plans while those blocks compute.
        This holds whether or not a plan is cached, so the result never depends on earlier prompts.
        """
        ops, preferred = self._plan.ops, module._modules.get("comfy_attention")
        if self.chosen or getattr(preferred, "function", None) or mask is not None or "attention" in ops.off:
            self.as_stock(module, mask)
            return
        if last_block or self._shape[-1] > LONGEST_UNPLANNED:
            self._plan.attended.add(self._shape)
        if self._shape in self._plan.attended or not ops.attempt(
            attention, self._q, self._k, self._v, self._heads, self._out
        ):
            with sdpa_kernel(CUDNN_FIRST, set_priority=True):
                self._out_by_head.copy_(torch.nn.functional.scaled_dot_product_attention(*self._by_head))
            ops.count("attention")

    def as_stock(self, module: Any, mask: Tensor | None = None) -> None:
        preferred, operands = module._modules.get("comfy_attention"), self._by_head
        arguments = {"transformer_options": self._options} | (
            {} if preferred is None else {"preferred_attention": preferred}
        )
        if self.chosen:  # foreign code may keep what it is given, and our buffers are about to be reused
            operands = [x.clone(memory_format=torch.contiguous_format) for x in operands]
        self._out.copy_(self._host(*operands, self._heads, mask, skip_reshape=True, **arguments))
