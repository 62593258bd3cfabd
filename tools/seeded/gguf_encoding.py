"""Packs a matrix into GGUF's types, on any device. It rounds to the nearest level, and searches for no better scale."""

import torch
from torch import Tensor

from ...kernels.gguf_types import Packing, Plane

# For the K types: the values that share a scale, and the largest scale.
GROUPS = {"Q2_K": (16, 15), "Q3_K": (16, 31), "Q4_K": (32, 63), "Q5_K": (32, 63), "Q6_K": (16, 127)}
SMALLEST_HALF = 2.0**-24


def encode(matrix: Tensor, packing: Packing) -> Tensor:
    """The bytes of each row."""
    if not packing.planes:
        return matrix.to(packing.dtype).view(torch.uint8)
    group, largest_scale = GROUPS.get(packing.name, (packing.values, 1))
    values = matrix.float().view(-1, packing.values // group, group)
    blocks = torch.zeros(len(values), packing.size, dtype=torch.uint8, device=matrix.device)
    top = 2 ** sum(plane.bits for plane in packing.planes) - 1

    minimums = None
    if packing.floor_at is None:
        reach = values.abs().amax(2) / (top // 2)
    else:
        floor, minimums = _factored(-values.amin(2).clamp_max(0), largest_scale)
        _write_number(blocks, packing.floor_at, floor if packing.name in GROUPS else -floor * minimums)
        values = values + (floor * minimums)[..., None]
        reach = values.amax(2) / top
    step, scales = _factored(reach, largest_scale)
    scales = scales.clamp_min(1)
    _write_number(blocks, packing.step_at, step)
    _write_scales(blocks, packing.name, scales.byte(), (scales if minimums is None else minimums).byte())

    lowest = 0 if minimums is not None else -(top // 2)
    levels = (values / (step * scales)[..., None]).round_().clamp_(lowest, top if lowest == 0 else -lowest)
    _write_planes(blocks, packing.planes, (levels.to(torch.int8) + packing.zero).view(torch.uint8).flatten(1))
    return blocks.view(len(matrix), -1)


def _factored(wanted: Tensor, largest: int) -> tuple[Tensor, Tensor]:
    """An fp16 number for each block, and integers up to `largest` whose products with it come near `wanted`."""
    number = (wanted.amax(1, keepdim=True) / largest).clamp_min(SMALLEST_HALF).half().float()
    return number, (wanted / number).round().clamp_max(largest)


def _write_number(blocks: Tensor, at: int, number: Tensor) -> None:
    blocks[:, at : at + 2] = number.half().view(torch.uint8)


def _write_planes(blocks: Tensor, planes: tuple[Plane, ...], integers: Tensor) -> None:
    for at, bits, span in planes:
        fields = (integers & (2**bits - 1)).unflatten(1, (-1, 8 // bits, span))
        for index, field in enumerate(fields.unbind(2)):
            blocks[:, at : at + integers.shape[1] * bits // 8] |= field.flatten(1) << index * bits
        integers = integers >> bits % 8


def _write_scales(blocks: Tensor, name: str, scales: Tensor, minimums: Tensor) -> None:
    if name == "Q2_K":
        blocks[:, :16] = scales | minimums << 4
    elif name == "Q3_K":
        _write_planes(blocks, (Plane(96, 4, 8), Plane(104, 2, 4)), scales + 32)
    elif name == "Q6_K":
        blocks[:, 192:208] = scales
    elif name in GROUPS:
        blocks[:, 4:8] = scales[:, :4] | scales[:, 4:] >> 4 << 6
        blocks[:, 8:12] = minimums[:, :4] | minimums[:, 4:] >> 4 << 6
        blocks[:, 12:16] = scales[:, 4:] & 15 | minimums[:, 4:] << 4
