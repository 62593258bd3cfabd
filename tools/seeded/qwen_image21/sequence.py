"""Order, positions and masks of the one sequence of Qwen-Image 2.1: text with references in it, then the target."""

from collections.abc import Sequence

import torch
from torch import Tensor

Segment = tuple[int, int, Tensor | None]  # first row, end row, and a mask over the keys before the end


def interleave(text: Tensor, references: Sequence[Tensor], slots: Sequence[int], target: Tensor) -> list[Tensor]:
    """Runs of text [B, N, C] and images [B, C, H, W], in order. A reference without a slot follows the text."""
    pieces, taken = [], 0
    for index, reference in enumerate(references):
        slot = slots[index] if index < len(slots) else text.shape[1]
        pieces += [text[:, taken:slot], reference]
        taken = slot
    return [piece for piece in (*pieces, text[:, taken:], target) if piece.shape[1]]


def is_image(piece: Tensor) -> bool:
    return piece.ndim == 4


def rows(piece: Tensor) -> int:
    return piece.shape[2] * piece.shape[3] if is_image(piece) else piece.shape[1]


def as_rows(image: Tensor) -> Tensor:
    return image.flatten(2).mT


def as_image(tokens: Tensor, like: Tensor) -> Tensor:
    return torch.unflatten(tokens.mT, 2, like.shape[2:])


def positions(pieces: Sequence[Tensor]) -> Tensor:
    """[N, 3]. Text counts up on all axes. An image holds the first axis still, and then skips its longer side."""
    target, count, found = pieces[-1], 0, []
    device = target.device
    for piece in pieces:
        if is_image(piece):
            axes = [_centred(piece.shape[axis], target.shape[axis], device) for axis in (2, 3)]
            found.append(torch.cartesian_prod(torch.full((1,), float(count), device=device), *axes))
            count += max(piece.shape[2:])
        else:
            found.append((count + torch.arange(rows(piece), device=device).float()).repeat(3, 1).T)
            count += rows(piece)
    return torch.cat(found)


def _centred(side: int, target_side: int, device: torch.device) -> Tensor:
    """Every grid has the target's centre, which is -0.5 for an even side and -1 for an odd one."""
    return torch.arange(side, device=device).float() - (side + target_side % 2) / 2


def segments(pieces: Sequence[Tensor]) -> list[Segment]:
    """An image sees all rows up to its own end, and a text row all rows up to itself."""
    found: list[Segment] = []
    for piece in pieces:
        start = found[-1][1] if found else 0
        end = start + rows(piece)
        keys = torch.arange(end, device=piece.device)
        found.append((start, end, None if is_image(piece) else keys <= keys[start:, None]))
    return found
