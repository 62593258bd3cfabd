"""Draws a comparison: labelled pictures in a row, each above a map of its difference from the first."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

PAPER, INK = (24, 24, 27), (240, 240, 240)
NARROWEST = 320  # leaves room for the captions of a small picture
# One scale for all maps, so that they can be compared: a difference in levels, and its colour.
RAMP = {0: (0, 0, 0), 2: (40, 30, 130), 8: (170, 40, 130), 24: (250, 140, 30), 64: (255, 255, 220)}
HEAT = np.stack([np.interp(range(256), list(RAMP), tones) for tones in zip(*RAMP.values(), strict=True)], 1)


class Column(NamedTuple):
    caption: str
    difference_caption: str
    pictures: Tensor  # bytes: picture, row, column, RGB or RGBA


def draw(columns: Sequence[Column]) -> Tensor:
    """An IMAGE with one sheet for each picture. The pictures are not resampled."""
    sheets = [np.asarray(_sheet(columns, index)) for index in range(len(columns[0].pictures))]
    return torch.from_numpy(np.stack(sheets)).float().div_(255)


def _sheet(columns: Sequence[Column], index: int) -> Image.Image:
    stock = columns[0].pictures[index]
    width = max(stock.shape[1], NARROWEST)
    em = width // 22
    gap, band = em // 2, 2 * em
    lower = 2 * band + stock.shape[0]
    size = (gap + len(columns) * (width + gap), lower + max(stock.shape[0], len(RAMP) * band) + gap)
    sheet = Image.new("RGB", size, PAPER)
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(em)
    for place, column in enumerate(columns):
        left, picture = gap + place * (width + gap), column.pictures[index]
        pen.text((left, gap), column.caption, INK, font)
        sheet.paste(_opaque(picture), (left, band))
        pen.text((left, lower - band + gap), column.difference_caption or "Difference from stock", INK, font)
        if place:
            levels = (picture.short() - stock.short()).abs().amax(-1)
            sheet.paste(Image.fromarray(HEAT.astype(np.uint8)[levels.numpy()]), (left, lower))
    for place, (level, colour) in enumerate(RAMP.items()):
        top = lower + place * band
        pen.rectangle((gap, top, gap + band, top + em + gap), colour, INK)
        pen.text(
            (2 * gap + band, top + gap // 3), f"{level}{' or more' if level == max(RAMP) else ''} of 255", INK, font
        )
    return sheet


def _opaque(picture: Tensor) -> Image.Image:
    """Transparency shows as a chequerboard."""
    if picture.shape[-1] == 4:
        rows, columns = (torch.arange(side) // 16 for side in picture.shape[:2])
        board = 160 + 48 * ((rows[:, None, None] + columns[:, None]) % 2)
        alpha = picture[..., 3:] / 255
        picture = (picture[..., :3] * alpha + board * (1 - alpha)).round().byte()
    return Image.fromarray(picture.contiguous().numpy())
