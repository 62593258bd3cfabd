"""Cuts a call of the 20B model's block down for the first-use check, or for timing."""

import torch

from ..host.hooks import with_probe_hooks
from ..runtime.check import evenly_spaced
from .buffers import Call

ROWS = 32  # of the text, of the image, and of references that have their own modulation


def cropped(call: Call, rows: int = ROWS) -> Call:
    """Rows keep their own positions, which lie all over the picture."""
    image, text, split = call.hidden_states, call.encoder_hidden_states, call.timestep_zero_index
    text_rows = evenly_spaced(text.shape[1], rows, text.device)
    image_rows = evenly_spaced(split or image.shape[1], rows, image.device)
    if split is not None:
        references = split + evenly_spaced(image.shape[1] - split, rows, image.device)
        split, image_rows = len(image_rows), torch.cat([image_rows, references])
    mask = call.encoder_hidden_states_mask
    if mask is not None:  # the verdict stands for all masks, and this one may hide next to nothing
        mask = mask[..., text_rows]
        mask[..., len(text_rows) // 2 :] = torch.finfo(mask.dtype).min
    table = call.image_rotary_emb.index_select(2, torch.cat([text_rows, text.shape[1] + image_rows]))
    streams = image.index_select(1, image_rows), text.index_select(1, text_rows)
    return Call(*streams, mask, call.temb, table, with_probe_hooks(call.transformer_options), split)
