"""Lays out one call of the 20B model's block in the arena, where graphs can reach it."""

from typing import NamedTuple

from torch import Tensor

from ...kernels.qk_norm_rope import Rope
from ..host.modules import source_of
from ..host.types import Options
from ..runtime.attention import Attention, head_count
from ..runtime.context import RunContext

TEXT_STEP = 64  # rows; the text kernel's tile


class Call(NamedTuple):
    """The arguments of ComfyUI's block."""

    hidden_states: Tensor
    encoder_hidden_states: Tensor
    encoder_hidden_states_mask: Tensor | None
    temb: Tensor
    image_rotary_emb: Tensor
    transformer_options: Options
    timestep_zero_index: int | None = None


class Stream(NamedTuple):
    is_text: bool
    x: Tensor  # the residual stream
    update: Tensor  # takes the attention's projection, then the MLP's output
    qkv: tuple[Tensor, ...]  # its rows of the joint buffers
    attended: Tensor
    rope: Rope
    tables: list[tuple[slice, Tensor]]  # runs of rows, and their modulation as [blocks, B, 6, D]

    def modulation(self, block: int) -> list[tuple[slice, tuple[Tensor, ...]]]:
        """Shift, scale and gate, for attention and then for the MLP, each [B, 1, D]."""
        return [(rows, table[block].split(1, dim=1)) for rows, table in self.tables]


class Buffers:
    """The joint sequence is [padding, text, image].

    With our own arithmetic the text is padded to a multiple of 64 rows, so that one set of graphs serves many prompts.
    The padding holds whatever was there. It is harmless: rows meet only in attention, which starts after it.
    """

    def __init__(self, context: RunContext, call: Call, pads_text: bool, half_fma: bool) -> None:
        network, source = context.network, source_of(context.network)
        arena, dtype, split = context.arena, context.policy.dtype, call.timestep_zero_index
        (batch, text_rows, width), image_rows = call.encoder_hidden_states.shape, call.hidden_states.shape[1]
        padding = -text_rows % TEXT_STEP if pads_text else 0
        start, blocks, given = padding + text_rows, len(network.transformer_blocks), call.image_rotary_emb
        rows = start + image_rows
        self.shapes = (batch, start, image_rows, split, len(given), given.dtype, half_fma)
        self.last_block = blocks - 1

        joint = arena.take("joint", (4, batch, rows, width), dtype)  # Q, K, V and the attention's output
        table = arena.take("rope", (len(given), rows, *given.shape[3:]), given.dtype)
        table[:, padding:] = given[:, 0]
        self.modulation = arena.take("modulation", (blocks, len(call.temb), 2, 6, width), dtype)

        def stream(name: str, span: slice, tables: list[tuple[slice, Tensor]]) -> Stream:
            *qkv, attended = joint[:, :, span]
            x, update = (arena.take(part, attended.shape, dtype) for part in (name, f"{name} update"))
            rope = Rope(table[:, span], source.apply_rope1, half_fma)
            return Stream(name == "text", x, update, tuple(qkv), attended, rope, tables)

        spans = [slice(None)] if split is None else [slice(split), slice(split, None)]
        self.text = stream("text", slice(start), [(slice(None), self.modulation[:, :batch, 1])])
        self.image = stream(
            "image", slice(start, None), list(zip(spans, self.modulation[:, :, 0].split(batch, 1), strict=True))
        )
        self.outputs = (self.text.x[:, padding:], self.image.x)
        self.attended = (self.text.attended[:, padding:], self.image.attended)

        heads = head_count(network)
        operands = joint[:, :, padding:].unbind()
        self.attention = Attention(
            context, source.optimized_attention_masked, heads, call.transformer_options, operands
        )
        self.mask = None
        if call.encoder_hidden_states_mask is not None:
            self.mask = joint.new_zeros(batch, 1, text_rows + image_rows)
            self.mask[:, 0, :text_rows] = call.encoder_hidden_states_mask

    def load(self, call: Call) -> None:
        for own, given in zip(self.outputs, (call.encoder_hidden_states, call.hidden_states), strict=True):
            if own is not given:
                own.copy_(given)
