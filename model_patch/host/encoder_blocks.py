"""Reads the blocks of ComfyUI's Qwen2.5-VL. Those of the decoder and of the vision tower are one design."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...kernels.backend import Refusal
from .layers import fetch, has_functions
from .modules import child, is_plain, layer_at, replaced_in, source_of, structure_refusal
from .types import Layer
from .version import UPDATE

OTHER_ENCODER = Refusal("only Qwen2.5-VL has a fast path, so this encoder keeps its own layers")
OTHER_PARTS = Refusal("the encoder's block has parts that the fast block does not know", UPDATE)
MLP = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")


class Design(NamedTuple):
    """Where a tower keeps its parts."""

    blocks: str
    source: str  # the Python module that defines them
    attention: str
    linears: Sequence[str]  # those that make Q, K and V, then attention's output, then the MLP's
    norms: Sequence[str]
    others: Sequence[str]
    helpers: Sequence[str]  # functions of `source` that our kernels stand in for


DECODER = Design(
    "model.layers",
    "comfy.text_encoders.llama",
    "self_attn",
    (*(f"self_attn.{name}_proj" for name in "qkvo"), *MLP),
    ("input_layernorm", "post_attention_layernorm"),
    ("mlp",),
    ("apply_rope",),
)
VISION = Design(
    "visual.blocks",
    "comfy.text_encoders.qwen_vl",
    "attn",
    ("attn.qkv", "attn.proj", *MLP),
    ("norm1", "norm2"),
    ("mlp", "mlp.act_fn"),
    ("apply_rotary_pos_emb_vision", "rotate_half"),
)


class Heads(NamedTuple):
    queries: int
    keys: int
    width: int

    @property
    def total(self) -> int:
        return self.queries + 2 * self.keys


class Parts(NamedTuple):
    linears: list[Layer]
    norms: list[Layer]
    heads: Heads


def is_qwen25_vl(network: nn.Module) -> bool:
    return (type(network).__module__, type(network).__name__) == (DECODER.source, "Qwen25_7BVLI")


def read_block(block: nn.Module, design: Design) -> Parts | Refusal:
    """Refuses a block that holds or runs anything but what the fast block computes."""
    if refusal := structure_refusal(block, block.forward, (), design.source, ()):
        return refusal
    modules: dict[str, Any] = dict(block.named_modules())
    if modules.keys() != {"", design.attention, *design.linears, *design.norms, *design.others}:
        return OTHER_PARTS
    attention, mlp, norms = modules[design.attention], modules["mlp"], [modules[name] for name in design.norms]
    silu = type(child(mlp, "act_fn")) is nn.SiLU or getattr(mlp, "activation", None) is nn.functional.silu
    if not (silu and all(type(part).__module__ == design.source for part in (attention, mlp))):
        return OTHER_PARTS
    if not all(_is_rms_norm(norm, design) for norm in norms):
        return OTHER_PARTS
    heads = Heads(attention.num_heads, getattr(attention, "num_kv_heads", attention.num_heads), attention.head_dim)
    parts = Parts([layer_at(block, name) for name in design.linears], norms, heads)
    return replaced_in(source_of(block), *design.helpers) or parts


def _is_rms_norm(norm: nn.Module, design: Design) -> bool:
    known = type(norm).__name__ == "RMSNorm" and is_plain(norm, (design.source, "comfy.ops"))
    return known and not getattr(norm, "add", False)


def copy_norm_weight(norm: Layer, out: Tensor) -> None:
    """The decoder's norms are no layers of ComfyUI's, and read their weight as it is."""
    if not hasattr(type(norm), "weight_function"):
        out.copy_(norm.weight)
        return
    with fetch(norm, out, cast=has_functions(norm)) as weight:
        out.copy_(weight.data)


def is_patched_at_each_fetch(layer: Layer) -> bool:
    """A prefetched layer that streams gets its LoRA in place, so it must not be fetched twice."""
    prefetched = vars(layer).get("_prefetch")
    return bool(prefetched and prefetched["signature"] is None and vars(layer).get("weight_lowvram_function"))
