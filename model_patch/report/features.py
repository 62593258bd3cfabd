"""The features that the status names, and which of them a choice of settings leaves out."""

from ...kernels.backend import Refusal
from ..settings import Settings

CORE = ("text_qkv", "norm_modulate", "qk_norm_rope", "residual_gate", "cuda_graph")
TRITON = (*CORE[:4], "text_linear", "weight_upcast", "gguf_unpack", "quantize", "gemm_8bit", "swiglu", "lora")
ROUNDING = ("text_qkv", "fused_gelu", "attention")  # these move rounding
SHOWN_WHEN_OFF = (*ROUNDING, "prefix_cache")


def fallback(refusal: Refusal) -> dict[str, str]:
    return {"state": "fallback", "reason": refusal.reason} | ({"fix": refusal.fix} if refusal.fix else {})


def left_out(settings: Settings) -> dict[str, str]:
    """Features by the reason that they are off. A later line wins."""
    off: dict[str, str] = {}
    if settings.mode == "exact":
        off |= dict.fromkeys(ROUNDING, "it changes rounding, and mode exact keeps stock's")
    if not settings.native_kernels:
        off |= dict.fromkeys((*TRITON, *ROUNDING), "native_kernels is off")
    if not settings.fuse_text_qkv:
        off["text_qkv"] = "fuse_text_qkv is off"
    if not settings.cuda_graphs:
        off["cuda_graph"] = "cuda_graphs is off"
    if settings.mode == "off":
        off = dict.fromkeys(CORE, "the mode is off")
    return off
