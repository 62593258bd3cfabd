"""Finds and plans the layers of Qwen-Image 2.1's blocks."""

from collections.abc import Iterator
from typing import Any

from ...kernels.backend import Refusal
from ..host import modules as foreign
from ..host import version as host
from ..linear.decision import Role
from ..runtime.context import Plan, Stage
from .block import Block, Layers

ATTENTION = ("attn.to_q", "attn.to_k", "attn.to_v", "attn.to_out.0")


def _names(block: Any) -> tuple[str, ...]:
    merged = "gate_up" in block.img_mlp._modules
    return (*ATTENTION, *(("img_mlp.gate_up",) if merged else ("img_mlp.gate_layer", "img_mlp.proj")), "img_mlp.out")


def roles(model: Any) -> Iterator[tuple[str, Role]]:
    for index, block in enumerate(model.transformer_blocks):
        for name in _names(block):
            yield f"transformer_blocks.{index}.{name}", Role.IMAGE


def bind(plan: Plan, index: int, module: Any, home: str) -> Block | Refusal:
    try:
        own = {name: host.submodule(module, name) for name in _names(module)}
        attn, eps = module.attn, (module.img_norm1.eps, module.img_norm2.eps)
    except (KeyError, AttributeError) as error:
        return Refusal(f"ComfyUI's block has changed ({error!r})", host.UPDATE)
    if foreign.is_watched(module):
        return Refusal("another node pack has hooked the block", "Remove the node that hooks it.")
    called_as_they_are = {*own.values(), attn._modules.get("comfy_attention")}
    swapped = foreign.swapped_names(plan.patcher, f"transformer_blocks.{index}")
    if refusal := foreign.structure_refusal(module, module.forward, called_as_they_are, home, swapped):
        return refusal
    planned = [plan.linear(f"transformer_blocks.{index}.{name}", layer, Role.IMAGE) for name, layer in own.items()]
    layers = Layers(tuple(planned[:3]), planned[3], tuple(planned[4:-1]), planned[-1])
    kind, coarse = plan.engine.name_kind(tuple(layer.kind for layer in planned)), any(layer.coarse for layer in planned)
    return Block(
        index, attn, layers, eps, Stage.of(planned[:3]), Stage.of(planned[3:]), list(own.values()), kind, coarse
    )
