"""Binds our block into ComfyUI's own loop over the 20B model, for the length of one forward."""

import sys
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import comfy.model_management
import torch
from torch import Tensor, nn

from ..kernels.backend import Refusal
from ..kernels.qk_norm_rope import Rope
from . import check, dual_block, host, modulation, probes
from .attention import Attention
from .dual_block import Modulated, Stream, StreamLayers
from .linear import Linear
from .overriding import overriding
from .plan import Plan
from .precision import Role

TEXT = ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj", "attn.to_add_out", "txt_mlp.net.0.proj", "txt_mlp.net.2")
IMAGE = ("attn.to_q", "attn.to_k", "attn.to_v", "attn.to_out.0", "img_mlp.net.0.proj", "img_mlp.net.2")
BLOCK_HOOKS = ("double_block", "patches_replace.dit")  # these see a block's inputs and outputs
HONOURED_HOOKS = (*BLOCK_HOOKS, "post_input")
INEXACT = "this PyTorch or comfy-kitchen rounds differently from the kernel, and mode exact keeps stock's bits"


class Call(NamedTuple):
    """The arguments of ComfyUI's block."""

    hidden_states: Tensor
    encoder_hidden_states: Tensor
    encoder_hidden_states_mask: Tensor | None
    temb: Tensor
    image_rotary_emb: Tensor
    transformer_options: host.Options
    timestep_zero_index: int | None = None


class Block(NamedTuple):
    module: Any
    text: StreamLayers
    image: StreamLayers
    own_layers: list[nn.Module]
    kind: str  # the layers' formats
    eight_bit: bool


def _role(name: str, index: int, blocks: int) -> Role:
    if name in TEXT:
        return Role.TEXT
    # The MLP's second layer is the one that users report as sensitive, and its inputs are widest at the ends.
    return Role.FRAGILE if name == IMAGE[-1] and index in (0, blocks - 1) else Role.IMAGE


class DualStream:
    def __init__(self, plan: Plan, model: Any) -> None:
        self._plan, self._model = plan, model
        self._home = sys.modules[type(model).__module__]
        self._blocks: dict[int, Block | Refusal] = {}
        self._modulation = modulation.Modulation(plan, model)
        self._half_fma = self._settle_rounding()

    @staticmethod
    def layer_roles(model: Any) -> Iterator[tuple[str, Role]]:
        """Every block's linear layers but modulation."""
        count = len(model.transformer_blocks)
        for index, name in product(range(count), (*TEXT, *IMAGE)):
            yield f"transformer_blocks.{index}.{name}", _role(name, index, count)

    @staticmethod
    def modulation_layers(model: Any) -> list[str]:
        indices = range(len(model.transformer_blocks))
        return [f"transformer_blocks.{index}.{name}" for index, name in product(indices, modulation.LAYERS)]

    def forward(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        blocks = list(self._model.transformer_blocks)
        # Only the host's own loop is known to drop a block's inputs and outputs at once.
        trusted = host.is_own_method(self._model, "_forward") and not any(map(host.is_watched, blocks))
        ours = [(block, partial(self._block, i, block, block.forward, trusted)) for i, block in enumerate(blocks)]
        with overriding("forward", ours):
            return executor(*args, **kwargs)

    def _settle_rounding(self) -> bool:
        plan, width = self._plan, self._model.inner_dim
        if plan.settings.mode != "exact" or not plan.settings.native_kernels or plan.unavailable:
            return False
        if not probes.norm_is_exact(plan.device, plan.dtype, width):
            plan.ops.off["norm_modulate"] = INEXACT
        half_fma = probes.exact_rope_rounding(plan.device, plan.dtype, width, self._home.apply_rope1)
        if half_fma is None:
            plan.ops.off["qk_norm_rope"] = INEXACT
        return bool(half_fma)

    def _block(self, index: int, module: Any, stock: Any, trusted: bool, /, *args: Any, **kwargs: Any) -> Any:
        comfy.model_management.throw_exception_if_processing_interrupted()
        if index not in self._blocks:
            self._blocks[index] = self._bind(index, module, stock)
        block = self._blocks[index]
        refusal = block if isinstance(block, Refusal) else _call_refusal(self._plan, args, kwargs)
        if refusal is None and isinstance(block, Block):
            return self._checked(index, block, partial(stock, **kwargs), Call(**kwargs), trusted)
        self._plan.ops.count("block", refusal)
        return stock(*args, **kwargs)

    def _checked(self, index: int, block: Block, stock: Any, call: Call, trusted: bool) -> Any:
        plan, options = self._plan, call.transformer_options
        hooks = host.hook_names(options)
        attention = Attention(plan.ops, self._home.optimized_attention_masked, block.module.attn, options)
        masked, split = call.encoder_hidden_states_mask is not None, call.timestep_zero_index is not None
        kind = (plan.signature, block.kind, masked, split, attention.chosen, *hooks)
        if kind not in plan.engine.verdicts:
            given = [call.encoder_hidden_states.clone(), call.hidden_states.clone()]
            call = call._replace(encoder_hidden_states=given[0], hidden_states=given[1])
            stock = partial(stock, encoder_hidden_states=given[0], hidden_states=given[1])
            ours = partial(self._run, index, block, call, attention, lend=False)
            if outputs := check.first_use(plan, kind, given, ours, stock, block.own_layers, block.eight_bit):
                return outputs
        if refusal := plan.engine.verdicts[kind]:
            plan.ops.count("block", refusal)
            return stock()
        return self._run(index, block, call, attention, lend=trusted and not any(h in BLOCK_HOOKS for h in hooks))

    def _run(self, index: int, block: Block, call: Call, attention: Attention, lend: bool) -> tuple[Tensor, ...]:
        """With `lend`, returns the arena's own buffers, which the next block updates in place."""
        plan, split = self._plan, call.timestep_zero_index
        (batch, text_rows, _), image_rows = call.encoder_hidden_states.shape, call.hidden_states.shape[1]
        table = self._modulation.stage(index, block.module, call.temb, batch, call.transformer_options)
        text = self._stream("text", block.text, call.encoder_hidden_states, 0, partial(_parts, table, 1, batch, None))
        image = self._stream("image", block.image, call.hidden_states, text_rows, partial(_parts, table, 0, batch, split))

        mask = None
        if call.encoder_hidden_states_mask is not None:
            mask = text.x.new_zeros(batch, 1, text_rows + image_rows)
            mask[:, 0, :text_rows] = call.encoder_hidden_states_mask
        rope = Rope(call.image_rotary_emb[:, 0], self._home.apply_rope1, self._half_fma)
        key = (index, block.kind, batch, text_rows, image_rows, split)
        dual_block.forward(plan, key, text, image, rope, partial(attention, mask=mask))
        return (text.x, image.x) if lend else (text.x.clone(), image.x.clone())

    def _stream(self, name: str, layers: StreamLayers, given: Tensor, start: int, parts: Any) -> Stream:
        arena = self._plan.arena
        x, update = arena.take(name, given.shape, given.dtype), arena.take(f"{name} update", given.shape, given.dtype)
        if x is not given:
            x.copy_(given)
        return Stream(name, layers, x, update, slice(start, start + given.shape[1]), parts)

    def _bind(self, index: int, module: Any, stock: Any) -> Block | Refusal:
        try:
            own = {name: module.get_submodule(name) for name in (*TEXT, *IMAGE, *modulation.LAYERS)}
            if refusal := host.structure_refusal(module, stock, set(own.values()), self._home.__name__):
                return refusal
            return self._planned(index, module, own)
        except AttributeError as error:
            return Refusal(f"ComfyUI's block has changed ({error})", host.UPDATE)

    def _planned(self, index: int, module: Any, own: dict[str, nn.Module]) -> Block:
        plan, count, attn = self._plan, len(self._model.transformer_blocks), module.attn
        fused = TEXT[:3] if plan.settings.fuse_text_qkv else ()
        layers = [
            plan.linear(f"transformer_blocks.{index}.{name}", own[name], _role(name, index, count), name in fused)
            for name in (*TEXT, *IMAGE)
        ]
        text = _stream_layers(layers[:6], attn.norm_added_q, attn.norm_added_k, module.txt_norm1, module.txt_norm2)
        image = _stream_layers(layers[6:], attn.norm_q, attn.norm_k, module.img_norm1, module.img_norm2)
        kind = repr([layer.kind for layer in layers])
        return Block(module, text, image, list(own.values()), kind, any(layer.coarse for layer in layers))


def _stream_layers(layers: list[Linear], norm_q: Any, norm_k: Any, first: Any, second: Any) -> StreamLayers:
    q, k, v, out, up, down = layers
    return StreamLayers((q, k, v), out, (up, down), norm_q, norm_k, (first.eps, second.eps), up.module.out_features)


def _call_refusal(plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Refusal | None:
    if refusal := host.argument_refusal(kwargs, Call._fields):
        return refusal
    if args or not all(name in kwargs for name in Call._fields[:-1]):
        return Refusal("the block is called in a way that ComfyUI's own loop does not use", host.UPDATE)
    call = Call(**kwargs)
    image, text, table = call.hidden_states, call.encoder_hidden_states, call.image_rotary_emb
    batch, rows = len(image), image.shape[1] + text.shape[1]
    usual = (
        image.dtype == text.dtype == call.temb.dtype == plan.dtype
        and image.device == plan.device
        and len(text) == batch
        and text.shape[1] > 0
        and call.temb.shape == (batch * (1 if call.timestep_zero_index is None else 2), image.shape[2])
        and isinstance(table, Tensor)
        and table.shape[1:3] == (1, rows)
    )
    if not usual:
        return Refusal("a patch gives the block inputs of unusual shapes or types", "Remove the node that adds it.")
    if torch.is_grad_enabled():
        return Refusal("gradients are wanted, and the fast block has none")
    return host.hook_refusal(call.transformer_options, HONOURED_HOOKS)


def _parts(table: Tensor, stream: int, batch: int, split: int | None) -> list[Modulated]:
    spans = [slice(None)] if split is None else [slice(split), slice(split, None)]
    halves = table[:, stream].split(batch)
    return [Modulated(span, *half.split(1, dim=1)) for span, half in zip(spans, halves, strict=False)]
