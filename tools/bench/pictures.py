"""Writes the pictures that prompts load, and compares those that they save."""

import math
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ...api_workflows.client import Json

Pixels = NDArray[np.uint8]
USUAL_SIZE = (1024, 1024)
PNG_DEPTH = 24  # the byte that gives the bits of a channel


def size_of(file: Path) -> tuple[int, int]:
    """The usual size, if there is no such picture."""
    try:
        with Image.open(file) as picture:
            return picture.size
    except OSError:
        return USUAL_SIZE


def write_picture(path: Path, size: tuple[int, int]) -> None:
    """Detail at every scale, down to grain, so that the file is as large as a photograph's. Its name seeds it."""
    random = np.random.default_rng(zlib.crc32(path.name.encode()))
    total = np.full((size[1], size[0], 3), 128.0, np.float32)
    for cell, weight in ((256, 0.6), (64, 0.3), (16, 0.15), (4, 0.08), (1, 0.02)):
        coarse = random.integers(0, 256, (size[1] // cell + 2, size[0] // cell + 2, 3), np.uint8)
        total += weight * (np.asarray(Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC), np.float32) - 128)
    Image.fromarray(total.clip(0, 255).astype(np.uint8)).save(path, compress_level=1)


def saved_files(outputs: Json) -> list[str]:
    """What a prompt's nodes saved, or else what they previewed, within the server's base directory."""
    found = [image for key in sorted(outputs) for image in outputs[key].get("images", [])]
    saved = [image for image in found if image["type"] == "output"] or found
    return [str(Path(image["type"], image["subfolder"], image["filename"])) for image in saved]


def read_pixels(files: Sequence[Path]) -> Pixels | None:
    """All in one array, with a row for each pixel. None if there is no file, or if Pillow cannot read every bit."""
    pixels = []
    try:
        for file in files:
            with Image.open(file) as picture:
                if picture.format == "PNG" and file.read_bytes()[PNG_DEPTH] > 8:
                    return None
                pixels.append(np.asarray(picture.convert("RGBA")).reshape(-1, 4))
    except OSError:
        return None
    return np.concatenate(pixels) if pixels else None


def compare(ours: Pixels | None, stock: Pixels | None) -> Json:
    """The PSNR is of the colours. A flat picture, such as NaN gives, would make equality meaningless."""
    found: Json = {} if ours is None else {"flat": bool((ours == ours[0]).all())}
    if ours is None or stock is None:
        return found
    found["equal"] = bool(np.array_equal(ours, stock))
    if ours.shape == stock.shape and (error := np.square(ours[:, :3].astype(np.float32) - stock[:, :3]).mean()):
        found["psnr"] = round(10 * math.log10(255**2 / float(error)), 2)
    return found
