"""Finds and plans the layers of the 20B model's blocks."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from ...kernels.backend import Refusal
from ..host import modules as foreign
from ..host import version as host
from ..linear.decision import Role
from ..linear.matmul import Linear
from ..runtime.context import Plan, Stage
from . import modulation
from .block import Block, StreamLayers

TEXT_QKV = ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj")
TEXT = (*TEXT_QKV, "attn.to_add_out", "txt_mlp.net.0.proj", "txt_mlp.net.2")
IMAGE = ("attn.to_q", "attn.to_k", "attn.to_v", "attn.to_out.0", "img_mlp.net.0.proj", "img_mlp.net.2")
TEXT_NORMS = ("attn.norm_added_q", "attn.norm_added_k", "txt_norm1", "txt_norm2")
IMAGE_NORMS = ("attn.norm_q", "attn.norm_k", "img_norm1", "img_norm2")


def roles(model: Any) -> Iterator[tuple[str, Role]]:
    """Every block's linear layers but modulation."""
    count = len(model.transformer_blocks)
    for index, name in product(range(count), (*TEXT, *IMAGE)):
        yield f"transformer_blocks.{index}.{name}", _role(name, index, count)


def _role(name: str, index: int, count: int) -> Role:
    if name in TEXT:
        return Role.TEXT
    # Users report the MLP's second layer as the most sensitive. Keeping it in 16 bits at both ends costs under 1%.
    return Role.FRAGILE if name == IMAGE[-1] and index in (0, count - 1) else Role.IMAGE


def bind(plan: Plan, index: int, count: int, module: Any, forward: Any, home: str) -> Block | Refusal:
    try:
        own = [host.submodule(module, name) for name in (*TEXT, *IMAGE)]
        norms = [host.submodule(module, name) for name in (*TEXT_NORMS, *IMAGE_NORMS)]
    except KeyError as error:
        return Refusal(f"ComfyUI's block has no {error}", host.UPDATE)
    called_as_they_are = {*own, *(module._modules.get(stream) for stream in modulation.STREAMS)}
    swapped = foreign.swapped_names(plan.patcher, f"transformer_blocks.{index}")
    if refusal := foreign.structure_refusal(module, forward, called_as_they_are, home, swapped):
        return refusal

    fused = TEXT_QKV if plan.settings.fuse_text_qkv else ()
    layers = [
        plan.linear(f"transformer_blocks.{index}.{name}", layer, _role(name, index, count), name in fused)
        for name, layer in zip((*TEXT, *IMAGE), own, strict=True)
    ]
    text, image = _stream(layers[:6], norms[:4]), _stream(layers[6:], norms[4:])
    before = Stage.of([*text.qkv, *image.qkv], [*norms[:2], *norms[4:6]])
    after = Stage.of([*layers[3:6], *layers[9:]])
    kind = plan.engine.name_kind(tuple(layer.kind for layer in layers))
    coarse = any(layer.coarse for layer in layers)
    # Code that is not ours may look across rows, as a scale for a whole input does.
    pads_text = not plan.stock_arithmetic and not any(layer.opaque for layer in layers[:6])
    return Block(index, module, text, image, before, after, own, kind, coarse, pads_text)


def _stream(layers: list[Linear], norms: list[Any]) -> StreamLayers:
    (q, k, v, out, mlp_in, mlp_out), (norm_q, norm_k, first, second) = layers, norms
    return StreamLayers((q, k, v), out, mlp_in, mlp_out, norm_q, norm_k, first.eps, second.eps)
