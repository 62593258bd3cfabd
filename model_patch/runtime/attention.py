"""Chooses the attention back end. A choice that the user made always wins."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...kernels.attention import attention
from ...kernels.backend import Refusal
from ..host.attention import keeps_no_inputs
from ..host.hooks import ATTENTION_OVERRIDE, user_chose_attention
from ..host.modules import child, layer_at
from ..host.types import Options, Transformer
from .context import RunContext

MAX_UNPLANNED = 9000**2  # queries times keys; beyond this, one forward on our kernel loses more than planning takes
PREFERRED_ATTENTION = "comfy_attention"  # in newer ComfyUIs, the part of an attention module that may name a back end
MASKED = Refusal("the prompt has a mask, and attention under one stays in 16 bits")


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
        planning_forward: int = 1,
    ) -> None:
        self._context, self._stock, self._heads, self._options = context, stock, heads, options
        self._q, self._k, self._v, self._out = qkv_out
        *self._by_head, self._out_by_head = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in qkv_out)
        self._shape = (*self._q.shape, self._k.shape[1])
        self._planning_forward = planning_forward
        self.chosen_by_user = user_chose_attention(stock, options)
        # Sage may sum strided keys in another order, so mode exact keeps to stock's layout.
        self._reads_in_place = not context.policy.stock_arithmetic and keeps_no_inputs(stock, options)

    def __call__(self, module: nn.Module, last_block: bool, mask: Tensor | None = None) -> None:
        context, preferred = self._context, getattr(child(module, PREFERRED_ATTENTION), "function", None)
        if self._in_8_bits(mask, preferred is not None):
            return
        if self.chosen_by_user or preferred or mask is not None or context.report.is_off("attention"):
            self.as_stock(module, mask, self._reads_in_place)
        else:
            self._on_cudnn(last_block)

    def without_cudnn(self, module: nn.Module, mask: Tensor | None) -> None:
        """In 16 bits, for a shape that is not met often enough to repay cuDNN's planning."""
        context, card = self._context, self._context.policy.card
        chosen = self.chosen_by_user or getattr(child(module, PREFERRED_ATTENTION), "function", None)
        operands = (self._q, self._k, self._v, self._heads, self._out)
        if chosen or card is None:
            self.as_stock(module, mask)
        elif mask is not None:  # ComfyUI would give it to cuDNN, on any card
            q, k, v = self._by_head
            with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
                self._out_by_head.copy_(nn.functional.scaled_dot_product_attention(q, k, v, mask))
        elif not (card.hopper and context.ops.attempt(attention, *operands)):
            self.as_stock(module)

    def go_straight_to_cudnn(self) -> None:
        self._context.forwards_by_shape[self._shape] = self._planning_forward

    def _in_8_bits(self, mask: Tensor | None, file_has_chosen: bool) -> bool:
        """Whether it ran. The switch is for one MODEL, so it goes before the flags. The mode alone does not."""
        kernel, report = self._context.int8_attention, self._context.report
        if kernel is None:
            return False
        by_flag = self.chosen_by_user and self._context.int8_attention_is_implied
        if file_has_chosen or by_flag or ATTENTION_OVERRIDE in self._options:
            report.leave_out(["attention_8bit"], "the attention that you chose runs instead")
            return False
        if isinstance(kernel, Refusal) or mask is not None:
            report.count("attention_8bit", kernel if isinstance(kernel, Refusal) else MASKED)
            return False
        self._out_by_head.copy_(kernel(*self._by_head))
        report.count("attention_8bit")
        return True

    def _on_cudnn(self, last_block: bool) -> None:
        """cuDNN keeps the CPU busy for 40 ms or more at each new length, while the card would have nothing to do.

        So on Hopper a run uses our kernel up to the last block of its `planning_forward`, and cuDNN plans while those
        compute. This holds whether or not a plan is cached, so the result never depends on earlier prompts.
        """
        context, card = self._context, self._context.policy.card
        context.forwards_by_shape[self._shape] += last_block
        if self._q.shape[1] * self._k.shape[1] > MAX_UNPLANNED or not (card and card.hopper):
            self.go_straight_to_cudnn()
        operands = (self._q, self._k, self._v, self._heads, self._out)
        if context.forwards_by_shape[self._shape] >= self._planning_forward or not context.ops.attempt(
            attention, *operands
        ):
            self._out_by_head.copy_(on_cudnn(*self._by_head))
            context.report.count("attention")

    def as_stock(self, module: nn.Module, mask: Tensor | None = None, in_place: bool = False) -> None:
        preferred, operands = child(module, PREFERRED_ATTENTION), self._by_head
        arguments = {"transformer_options": self._options} | (
            {} if preferred is None else {"preferred_attention": preferred}
        )
        if self.chosen_by_user and not in_place:  # foreign code may keep what it is given, and our buffers are reused
            operands = [x.clone(memory_format=torch.contiguous_format) for x in operands]
        self._out.copy_(self._stock(*operands, self._heads, mask, skip_reshape=True, **arguments))
