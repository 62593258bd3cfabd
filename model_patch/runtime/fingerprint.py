"""Tells whether weights were changed in place, for results that are kept between prompts.

Nothing announces such a change, since nodes run in inference mode, where tensors have no version. Reading gigabytes
of RAM would take as long as a prompt, so this takes one word from every row, along diagonals that cross every column.
"""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from ..host.file_ranges import is_read_from_file
from ..host.gguf import is_packed
from ..host.layers import own_tensors
from ..host.types import Layer

WORDS = {dtype.itemsize: dtype for dtype in (torch.uint8, torch.int16, torch.int32, torch.int64)}
END_BYTES = 64


def fingerprint(layers: Iterable[Layer]) -> tuple[int, ...]:
    """Of their weights, scales and biases."""
    tensors = ((x, is_packed(layer)) for layer in layers for x in own_tensors(layer))
    return fingerprint_of(_ends(x.as_subclass(Tensor)) if packed else x for x, packed in tensors)


def fingerprint_of(given: Iterable[Tensor]) -> tuple[int, ...]:
    """A number for each tensor. It is the same in RAM and on the card."""
    diagonals: dict[tuple[object, ...], Tensor] = {}
    alike: defaultdict[tuple[object, ...], dict[int, Tensor]] = defaultdict(dict)
    sums: dict[int, int] = {}
    tensors = [x for x in given if x.numel() and not x.is_meta]
    for place, tensor in enumerate(tensors):
        if is_read_from_file(tensor):  # nothing can write into it, and reading could fetch it from the disk
            sums[place] = tensor.data_ptr()
        else:
            sample = _of_each_row(tensor.as_subclass(Tensor), diagonals)
            alike[sample.device, sample.dtype, len(sample)][place] = sample
    for samples in alike.values():  # together, since each trip to the card's results is a wait
        words = torch.stack(list(samples.values()))
        words = (words.view(torch.int32) if words.itemsize == 8 else words).long()  # or two top bits would cancel
        odd = torch.arange(1, 2 * words.shape[1], 2, device=words.device)  # so that order counts, and no bit is lost
        sums.update(zip(samples, words.mul_(odd).sum(1).tolist(), strict=True))
    return tuple(sums[place] for place in range(len(tensors)))


def _ends(tensor: Tensor) -> Tensor:
    """Nothing writes into packed weights, and touching each row could fetch their whole file from the disk."""
    raw = tensor.reshape(-1).view(torch.uint8)
    return torch.cat([raw[:END_BYTES], raw[-END_BYTES:]])


def _of_each_row(tensor: Tensor, diagonals: dict[tuple[object, ...], Tensor]) -> Tensor:
    """All of a bias or of a column of scales."""
    raw = tensor.reshape(-1).view(torch.uint8)
    rows = len(tensor) if tensor.ndim > 1 and tensor.numel() > len(tensor) else 1
    words = raw.view(WORDS[math.gcd(len(raw) // rows, int(raw.storage_offset()), max(WORDS))])
    if rows == 1:
        return words
    width = len(words) // rows
    if (key := (rows, width, words.device)) not in diagonals:
        row = torch.arange(rows, device=words.device)
        diagonals[key] = row * width + row % width
    return words.index_select(0, diagonals[key])
