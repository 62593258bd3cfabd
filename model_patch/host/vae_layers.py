"""Which VAEs we know, what we read of their layers, and whether another pack has changed them."""

from typing import Any

from torch import Tensor, nn

from ...kernels.backend import Refusal
from . import overrides
from .layers import has_foreign_functions, is_quantized
from .modules import has_hooks, is_own_method, is_unmodified
from .types import Layer

WAN, WAN_2_2 = "comfy.ldm.wan.vae", "comfy.ldm.wan.vae2_2"
UNPATCH = "Remove the node that patches the VAE."


class Convolution(Layer):
    in_channels: int
    out_channels: int


class Norm(nn.Module):
    gamma: Tensor
    scale: float


class Shortcut(nn.Module):
    """2.1's way around a level. It has no weights, and trades channels for frames, rows and columns."""

    in_channels: int
    out_channels: int
    factor_t: int
    factor_s: int


def is_known(vae: Any) -> bool:
    """The 20B model has Wan 2.1's VAE. Qwen-Image 2.1 has Wan 2.2's, made for single pictures."""
    model = getattr(vae, "first_stage_model", None)
    return type(model).__name__ == "WanVAE" and (type(model).__module__, vae.latent_dim) in ((WAN, 3), (WAN_2_2, 2))


def in_any_type(model: nn.Module) -> overrides.Override:
    """Lets stock compute in its input's type. Its norms and 3-D convolutions cast their weights in any case."""
    layers: list[Any] = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
    return overrides.forwards_replaced((layer, layer.forward_comfy_cast_weights) for layer in layers)


def change_refusal(model: nn.Module, half: nn.Module) -> Refusal | None:
    """Refuses an encoder or a decoder that may do more than its source says, or not the same at each call."""
    if has_hooks(model) or not (is_own_method(model, "encode") and is_own_method(model, "decode")):
        return Refusal("another node pack has replaced or hooked the VAE's encode or decode", UNPATCH)
    for name, module in (*half.named_modules(), ("conv1", model.conv1), ("conv2", model.conv2)):
        if not _is_unchanged(module):
            return Refusal(f"another node pack has changed {name or 'the network'} in the VAE", UNPATCH)
    return None


def _is_unchanged(module: Any) -> bool:
    if not is_unmodified(module):
        return False
    if isinstance(module, nn.Conv2d | nn.Conv3d):  # packs for seamless tiles change how these pad
        layer: Any = module
        usual = layer.padding_mode == "zeros" and set(layer.dilation) == {1} and is_own_method(layer, "_conv_forward")
        return usual and not has_foreign_functions(layer) and not is_quantized(layer.weight)
    attention = vars(module).get("optimized_attention")
    return attention is None or getattr(attention, "__module__", "").startswith("comfy.")
