"""Which rows attend to which. All of it runs in fp32, as stock's does: it is a small part of the work.

Each takes Q, K and V as one [S, H, D] tensor, and writes [S, query heads, D].
"""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ...kernels.operation import ceil_div
from ..host.encoder_blocks import Heads

ALIGNMENT = 16  # of a mask's rows, or PyTorch copies the mask at each call


class Masked:
    """One sequence, under an additive mask if there is one."""

    def __init__(self, mask: Tensor | None) -> None:
        self._mask = mask
        if mask is not None:
            aligned = mask.new_empty(*mask.shape[:-1], ceil_div(mask.shape[-1], ALIGNMENT) * ALIGNMENT)
            self._mask = aligned[..., : mask.shape[-1]].copy_(mask)

    def __call__(self, qkv: Tensor, heads: Heads, out: Tensor) -> None:
        """Each head of K and V is a batch of the queries that share it, so it is never repeated."""
        q, k, v = qkv.transpose(0, 1).split([heads.queries, heads.keys, heads.keys])
        q = q.unflatten(0, (heads.keys, -1))
        attended = scaled_dot_product_attention(q, k[:, None].expand_as(q), v[:, None].expand_as(q), self._mask)
        out.transpose(0, 1).unflatten(0, (heads.keys, -1)).copy_(attended)


class Windows:
    """Runs of rows that attend only among themselves. They go as one batch, the short ones padded under a mask."""

    def __init__(self, bounds: list[int], device: torch.device) -> None:
        starts, lengths = torch.tensor([(start, end - start) for start, end in pairwise(bounds)]).T[..., None]
        offsets = torch.arange(ceil_div(int(lengths.max()), ALIGNMENT) * ALIGNMENT)
        inside = offsets < lengths
        self._rows = (starts + offsets * inside).to(device)
        self._mask = torch.where(inside, 0.0, -torch.inf)[:, None, None].to(device)
        self._window, self._offset = inside.nonzero().T.to(device)

    def __call__(self, qkv: Tensor, heads: Heads, out: Tensor) -> None:
        q, k, v = qkv[self._rows].transpose(1, 2).chunk(3, 1)
        out.copy_(scaled_dot_product_attention(q, k, v, self._mask)[self._window, :, self._offset])


Attention = Masked | Windows


def within(bounds: Tensor, device: torch.device) -> Attention:
    """`bounds` has the first row of each run, and then the number of rows."""
    return Masked(None) if len(bounds) == 2 else Windows(bounds.tolist(), device)
