"""Chooses the attention back end. A choice that the user made always wins."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ...kernels.attention import attention
from ..host.hooks import user_chose_attention
from ..host.modules import child, layer_at
from ..host.types import Options, Transformer
from .context import RunContext

LONGEST_UNPLANNED = 9000  # beyond this, one forward on our kernel loses more than cuDNN's planning takes
PREFERENCE = "comfy_attention"  # in newer ComfyUIs, the part of an attention module that may name a back end


def head_count(network: Transformer) -> int:
    return layer_at(network, "transformer_blocks.0.attn").heads


def on_cudnn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """PyTorch's order of back ends has flash first, and all threads share it, so cuDNN is called by name."""
    cuda = torch.backends.cuda
    if q.is_cuda and cuda.can_use_cudnn_attention(cuda.SDPAParams(q, k, v, None, 0.0, False, False)):
        return torch._scaled_dot_product_cudnn_attention(q, k, v, None, False)[0]
    return nn.functional.scaled_dot_product_attention(q, k, v)


class Attention:
    """Attention over fixed [B, S, H * D] buffers. `stock` is the function that ComfyUI's block would call."""

    def __init__(
        self,
        context: RunContext,
        stock: Callable[..., Tensor],
        heads: int,
        options: Options,
        qkv_out: tuple[Tensor, ...],
    ) -> None:
        self._context, self._stock, self._heads, self._options = context, stock, heads, options
        self._q, self._k, self._v, self._out = qkv_out
        *self._by_head, self._out_by_head = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in qkv_out)
        self._shape = (*self._q.shape, self._k.shape[1])
        self.chosen_by_user = user_chose_attention(stock, options)

    def __call__(self, module: nn.Module, last_block: bool, mask: Tensor | None = None) -> None:
        """cuDNN keeps the CPU busy for 40 ms or more at each new length, while the card would have nothing to do.

        So a run's first forward uses our kernel up to its last block, and cuDNN plans while those blocks compute.
        This holds whether or not a plan is cached, so the result never depends on earlier prompts.
        """
        context, preferred = self._context, getattr(child(module, PREFERENCE), "function", None)
        if self.chosen_by_user or preferred or mask is not None or context.report.is_off("attention"):
            self.as_stock(module, mask)
            return
        if last_block or self._shape[-1] > LONGEST_UNPLANNED:
            context.attended.add(self._shape)
        operands = (self._q, self._k, self._v, self._heads, self._out)
        if self._shape in context.attended or not context.ops.attempt(attention, *operands):
            self._out_by_head.copy_(on_cudnn(*self._by_head))
            context.report.count("attention")

    def as_stock(self, module: nn.Module, mask: Tensor | None = None) -> None:
        preferred, operands = child(module, PREFERENCE), self._by_head
        arguments = {"transformer_options": self._options} | (
            {} if preferred is None else {"preferred_attention": preferred}
        )
        if self.chosen_by_user:  # foreign code may keep what it is given, and our buffers are about to be reused
            operands = [x.clone(memory_format=torch.contiguous_format) for x in operands]
        self._out.copy_(self._stock(*operands, self._heads, mask, skip_reshape=True, **arguments))
