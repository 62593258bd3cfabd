"""Stops a run whose prompt or latents come from the other model family's text encoder or VAE.

Stock loads the model first and then fails on a shape. A 20B model even takes 2.1's references, as 64 frames each.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from .families import family_of
from .host.patchers import network
from .host.types import Guider


class Companions(NamedTuple):
    """The text encoder and the VAE that go with a family."""

    model: str
    encoder: str
    text_width: int
    vae: str
    channels: int


QWEN_20B = Companions("the 20B Qwen-Image", "qwen_2.5_vl_7b_fp8_scaled", 3584, "qwen_image_vae", 16)
QWEN_21 = Companions("Qwen-Image 2.1", "qwen3vl_8b_int8_convrot", 4096, "qwen_image_2.1_vae_bf16", 64)
OWN_AND_OTHER = {"qwen_image": (QWEN_20B, QWEN_21), "qwen_image21": (QWEN_21, QWEN_20B)}


def require_matching_files(guider: Guider, latent: Tensor | None) -> None:
    """ComfyUI has already given an empty latent the model's channels, so only an encoded one can differ."""
    family = family_of(network(guider.model_patcher))
    if family is None:
        return
    own, other = OWN_AND_OTHER[family.name]
    conds, faults = list(_conds_in_use(guider)), []
    if any(_size(cond.get("cross_attn"), -1) == other.text_width for cond in conds):
        faults.append(
            f"The text encoder does not fit the model: the prompt is {other.text_width} wide, as for {other.model}, "
            f"and {own.model} takes {own.text_width}. "
            f"In Load CLIP, choose {own.encoder}.safetensors or another precision of it, with type qwen_image."
        )
    latents = [("the latent", latent)]
    latents += [("a reference", each) for cond in conds for each in cond.get("reference_latents") or ()]
    if wrong := [name for name, each in latents if _size(each, 1) == other.channels]:
        faults.append(
            f"The VAE does not fit the model: {wrong[0]} has {other.channels} channels, as for {other.model}, "
            f"and {own.model} takes {own.channels}. In Load VAE, choose {own.vae}.safetensors."
        )
    if faults:
        raise ValueError(" ".join([*faults, f"If you meant to run {other.model}, change the diffusion model instead."]))


def _conds_in_use(guider: Guider) -> Iterator[dict[str, Any]]:
    """At cfg 1 the model never sees the negative prompt, so any will do."""
    cfg = getattr(guider, "cfg", None)  # other packs' guiders may have none, or a schedule
    skips_negative = (
        isinstance(cfg, int | float) and cfg == 1 and not guider.model_options.get("disable_cfg1_optimization")
    )
    for name, conds in guider.original_conds.items():
        yield from () if name == "negative" and skips_negative else conds


def _size(tensor: object, axis: int) -> int | None:
    return tensor.shape[axis] if isinstance(tensor, Tensor) and tensor.ndim > 1 else None
