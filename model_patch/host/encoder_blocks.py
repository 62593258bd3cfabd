"""Reads the blocks of ComfyUI's Qwen2.5-VL and Qwen3-VL. Those of the decoders and vision towers are one design."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...kernels.advice import UPDATE
from ...kernels.backend import Refusal
from .layers import fetch, has_functions
from .modules import child, is_unmodified, layer_at, replaced_in, source_of, structure_refusal
from .types import Layer

OTHER_ENCODER = Refusal("only Qwen2.5-VL and Qwen3-VL-8B have a fast path, so this encoder keeps its own layers")
OTHER_PARTS = Refusal("the encoder's block has parts that the fast block does not know", UPDATE)
SWIGLU = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
LLAMA = "comfy.text_encoders.llama"


class TowerSpec(NamedTuple):
    """Where a tower keeps its parts."""

    blocks: str
    source: str  # the Python module that defines them
    attention: str
    qkv: Sequence[str]
    out: str
    mlp: Sequence[str]  # three layers are SwiGLU's, and two have GELU between them
    norms: Sequence[str]
    others: Sequence[str]
    helpers: Sequence[str]  # functions of `source` that our kernels stand in for
    head_norms: Sequence[str] = ()  # of Q and K
    attends_in_fp32: bool = False

    @property
    def linears(self) -> list[str]:
        return [*self.qkv, self.out, *self.mlp]


class Towers(NamedTuple):
    decoder: TowerSpec
    vision: TowerSpec
    shares_prefix: bool  # whether prompts with the same pictures share the decoder's work up to the last of them


_DECODER = TowerSpec(
    blocks="model.layers",
    source=LLAMA,
    attention="self_attn",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    out="self_attn.o_proj",
    mlp=SWIGLU,
    norms=("input_layernorm", "post_attention_layernorm"),
    others=("mlp",),
    helpers=("apply_rope",),
)
_VISION = TowerSpec(
    blocks="visual.blocks",
    source="comfy.text_encoders.qwen35",
    attention="attn",
    qkv=("attn.qkv",),
    out="attn.proj",
    mlp=("mlp.linear_fc1", "mlp.linear_fc2"),
    norms=("norm1", "norm2"),
    others=("mlp",),
    helpers=("apply_rope",),
)
QWEN3_VL = Towers(_DECODER._replace(head_norms=("self_attn.q_norm", "self_attn.k_norm")), _VISION, shares_prefix=True)
# Its keys have a bias far larger than they are, which 16 bits would lose them in. Its pictures are a few hundred rows.
QWEN25_VL = Towers(
    _DECODER._replace(attends_in_fp32=True),
    _VISION._replace(
        source="comfy.text_encoders.qwen_vl",
        mlp=SWIGLU,
        others=("mlp", "mlp.act_fn"),
        helpers=("apply_rotary_pos_emb_vision", "rotate_half"),
        attends_in_fp32=True,
    ),
    shares_prefix=False,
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
    head_norms: list[Layer]
    heads: Heads


def towers_of(network: nn.Module) -> Towers | None:
    source = type(network).__module__
    if (source, type(network).__name__) == (LLAMA, "Qwen25_7BVLI"):
        return QWEN25_VL
    is_qwen3_vl = source == "comfy.text_encoders.qwen3vl" and getattr(network, "model_type", None) == "qwen3vl_8b"
    return QWEN3_VL if is_qwen3_vl else None


def read_block(block: nn.Module, spec: TowerSpec) -> Parts | Refusal:
    """Refuses a block that holds or runs anything but what the fast block computes."""
    if refusal := structure_refusal(block, block.forward, (), spec.source, ()):
        return refusal
    modules: dict[str, Any] = dict(block.named_modules())
    if modules.keys() != {"", spec.attention, *spec.linears, *spec.norms, *spec.head_norms, *spec.others}:
        return OTHER_PARTS
    attention, mlp = modules[spec.attention], modules["mlp"]
    norms, head_norms = ([modules[name] for name in names] for names in (spec.norms, spec.head_norms))
    silu = type(child(mlp, "act_fn")) is nn.SiLU or getattr(mlp, "activation", None) is nn.functional.silu
    if silu != (spec.mlp == SWIGLU) or any(type(part).__module__ != spec.source for part in (attention, mlp)):
        return OTHER_PARTS
    if not all(_is_rms_norm(norm, spec) or _is_layer_norm(norm) for norm in norms):
        return OTHER_PARTS
    if not all(_is_rms_norm(norm, spec) and norm.eps == head_norms[0].eps for norm in head_norms):
        return OTHER_PARTS
    heads = Heads(attention.num_heads, getattr(attention, "num_kv_heads", attention.num_heads), attention.head_dim)
    parts = Parts([layer_at(block, name) for name in spec.linears], norms, head_norms, heads)
    return replaced_in(source_of(block), *spec.helpers) or parts


def _is_rms_norm(norm: nn.Module, spec: TowerSpec) -> bool:
    known = type(norm).__name__ == "RMSNorm" and is_unmodified(norm, (spec.source, "comfy.ops"))
    return known and not getattr(norm, "add", False)


def _is_layer_norm(norm: nn.Module) -> bool:
    return isinstance(norm, nn.LayerNorm) and norm.bias is not None and is_unmodified(norm, ("comfy.ops",))


def copy_norm(norm: Layer, weight_out: Tensor, bias_out: Tensor | None = None) -> None:
    """The decoder's norms are no layers of ComfyUI's, and read their weight as it is."""
    if not hasattr(type(norm), "weight_function"):
        weight_out.copy_(norm.weight)
        return
    with fetch(norm, weight_out, cast=has_functions(norm)) as weight:
        weight_out.copy_(weight.data)
        if bias_out is not None and weight.bias is not None:
            bias_out.copy_(weight.bias)


def cos_and_sin(rope: Sequence[Tensor] | Tensor) -> tuple[Tensor, Tensor]:
    """ComfyUI gives a block those tables first among others, or else a rotation matrix for each pair."""
    return (rope[..., 0, 0], rope[..., 1, 0]) if isinstance(rope, Tensor) else (rope[0], rope[1])


def is_patched_at_each_fetch(layer: Layer) -> bool:
    """A prefetched layer that streams gets its LoRA in place, so it must not be fetched twice."""
    prefetched = vars(layer).get("_prefetch")
    return bool(prefetched and prefetched["signature"] is None and vars(layer).get("weight_lowvram_function"))
