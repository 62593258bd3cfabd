"""Draws a comparison: labelled pictures in a row, each above a map of its difference from the first."""

import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

PAPER, INK = (24, 24, 27), (240, 240, 240)
NARROWEST = 320  # leaves room for the captions of a small picture
EMS, LETTERS = 22, 36  # a column's width, in font sizes and in letters of running text
# One scale for all maps, so that they can be compared: a difference in levels, and its colour.
RAMP = {0: (0, 0, 0), 2: (40, 30, 130), 8: (170, 40, 130), 24: (250, 140, 30), 64: (255, 255, 220)}
HEAT = np.stack([np.interp(range(256), list(RAMP), tones) for tones in zip(*RAMP.values(), strict=True)], 1)


class Sampled(NamedTuple):
    heading: Sequence[str]
    picture: Tensor  # bytes: row, column, RGB or RGBA
    difference: str


class Failed(NamedTuple):
    heading: Sequence[str]
    error: str


def draw(stock: Sampled, others: Sequence[Sampled | Failed]) -> Tensor:
    """One sheet, as a picture of an IMAGE. The pictures are not resampled."""
    columns: list[Sampled | Failed] = [stock, *others]
    height, width = stock.picture.shape[0], max(stock.picture.shape[1], NARROWEST)
    em = width // EMS
    gap, line = em // 2, 3 * em // 2
    upper = gap + line * max(len(column.heading) for column in columns)
    lower = upper + height + gap + line
    bottom = lower + max(height, len(RAMP) * (line + gap))
    sheet = Image.new("RGB", (gap + len(columns) * (width + gap), bottom + gap), PAPER)
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(em)

    def write(left: int, top: int, lines: Sequence[str]) -> None:
        for index, text in enumerate(lines):
            pen.text((left, top + index * line), text, INK, font)

    for place, column in enumerate(columns):
        left = gap + place * (width + gap)
        write(left, gap, column.heading)
        if isinstance(column, Failed):
            write(left, upper, textwrap.wrap(column.error, LETTERS, max_lines=(bottom - upper) // line))
            continue
        sheet.paste(_opaque(column.picture), (left, upper))
        write(left, lower - line, [column.difference if place else "Difference from stock"])
        if place:
            sheet.paste(_heat_map(column.picture, stock.picture), (left, lower))
    for place, (level, colour) in enumerate(RAMP.items()):
        top = lower + place * (line + gap)
        pen.rectangle((gap, top, gap + 2 * em, top + line), colour, INK)
        write(3 * em, top + gap // 3, [f"{level}{' or more' if level == max(RAMP) else ''} of 255"])
    return torch.from_numpy(np.array(sheet)).float().div_(255)


def _heat_map(picture: Tensor, stock: Tensor) -> Image.Image:
    levels = (picture.short() - stock.short()).abs().amax(-1)
    return Image.fromarray(HEAT.astype(np.uint8)[levels.numpy()])


def _opaque(picture: Tensor) -> Image.Image:
    """Transparency shows as a chequerboard."""
    if picture.shape[-1] == 4:
        rows, columns = (torch.arange(side) // 16 for side in picture.shape[:2])
        board = 160 + 48 * ((rows[:, None, None] + columns[:, None]) % 2)
        alpha = picture[..., 3:] / 255
        picture = (picture[..., :3] * alpha + board * (1 - alpha)).round().byte()
    return Image.fromarray(picture.contiguous().numpy())
