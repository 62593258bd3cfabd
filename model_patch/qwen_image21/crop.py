"""Cuts a forward of Qwen-Image 2.1 down for the first-use check, or for timing."""

from functools import partial

from torch import Tensor

from ..host import hooks
from ..runtime.check import evenly_spaced
from ..runtime.products import in_16_bits
from .buffers import Call
from .layers import SingleBlock
from .replacements import Arguments, call_block

TEXT_ROWS = 32
TARGET_SIDE = 8
REFERENCE_SIDE = 4


def cropped(call: Call, first_block: SingleBlock, side: int = TARGET_SIDE) -> Call:
    tokens = call.context.shape[1]
    text = call.context.index_select(1, evenly_spaced(tokens, TEXT_ROWS, call.context.device))
    references = call.ref_latents and [_corner(latent, REFERENCE_SIDE) for latent in call.ref_latents]
    slots = call.image_slots and [slot * text.shape[1] // max(tokens, 1) for slot in call.image_slots]
    options = hooks.with_probe_hooks(call.options)
    if hooks.block_replacements(options):
        options["patches_replace"] = {"dit": {("single_block", 0): partial(_like_a_controlnet, first_block)}}
    return Call(_corner(call.x, side), call.timesteps, text, references, slots, options)


def _corner(latent: Tensor, side: int) -> Tensor:
    return latent[..., :side, :side].contiguous()


def _like_a_controlnet(block: SingleBlock, arguments: Arguments, extra: Arguments) -> dict[str, Tensor]:
    """Stands in for the user's replacements. It runs a second block on its arguments, which tests them all."""
    given = arguments["img"].clone()
    out = extra["original_block"](arguments)["img"]
    with in_16_bits(block.linears):  # on both sides of the check
        return {"img": out + call_block(block.module, arguments | {"img": given.clone()}) - given}
