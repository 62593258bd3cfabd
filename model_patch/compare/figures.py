"""The figures of a comparison, as the data that the API and the node's table get."""

import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..settings import Settings
from .trials import STOCK, Trial

Row = dict[str, Any]
Report = dict[str, Any]
SCHEMA = 1
MIN_NOISE = 0.02  # of the time, since a few runs can agree by chance


def build(
    trials: Mapping[str, Trial], pictures: Mapping[str, Tensor], errors: Mapping[str, str], settings: Settings
) -> Report:
    stock = trials[STOCK]
    rows = [_row(mode, trial, stock, pictures[mode], pictures[STOCK]) for mode, trial in trials.items()]
    for row in rows:
        others = (mode for mode in trials if mode != row["mode"])
        row["ties_with"] = [mode for mode in others if is_tie(trials[row["mode"]].seconds, trials[mode].seconds)]
    quickest = min(rows, key=lambda row: row["seconds"])
    fastest = [mode for mode in trials if mode in (quickest["mode"], *quickest["ties_with"])]
    return {
        "schema": SCHEMA,
        "device": stock.status["device"],
        "pictures": len(pictures[STOCK]),
        "runs": len(stock.seconds),
        "fastest": fastest if len(stock.seconds) > 1 else [],
        "switches": {name: value for name, value in dataclasses.asdict(settings).items() if name != "mode"},
        "rows": rows + [{"mode": mode, "error": error} for mode, error in errors.items()],
    }


def is_tie(one: Sequence[float], other: Sequence[float]) -> bool:
    """Whether two modes' times differ by no more than each mode's own runs do."""
    first, second = statistics.median(one), statistics.median(other)
    noise = max(one) - min(one) + max(other) - min(other)
    return abs(first - second) <= max(noise, MIN_NOISE * max(first, second))


def pixel_error(pictures: Tensor, stock: Tensor) -> dict[str, float | None]:
    """Over all pictures and channels. Equal pixels have an infinite PSNR, which JSON can only give as null."""
    pairs = zip(pictures, stock, strict=True)
    counts = sum(
        ((a.short() - b.short()).abs().flatten().bincount(minlength=256) for a, b in pairs), torch.zeros(256).long()
    )
    shares, levels = counts.double() / stock.numel(), torch.arange(256).double()
    squared = float(shares @ levels**2)
    return {"mae": float(shares @ levels), "psnr": 10 * math.log10(255**2 / squared) if squared else None}


def _row(mode: str, trial: Trial, stock: Trial, pictures: Tensor, stock_pictures: Tensor) -> Row:
    def distance(part: slice) -> Row:
        identical = torch.equal(trial.latents[part], stock.latents[part])
        return {"identical": identical, **pixel_error(pictures[part], stock_pictures[part])}

    seconds = statistics.median(trial.seconds)
    return {
        "mode": mode,
        "seconds": round(seconds, 4),
        "seconds_each": [round(each, 4) for each in trial.seconds],
        "speedup": round(statistics.median(stock.seconds) / seconds, 3),
        "peak_vram_gib": None if trial.peak_bytes is None else round(trial.peak_bytes / 2**30, 2),
        **distance(slice(None)),
        "pictures": [distance(slice(index, index + 1)) for index in range(len(pictures))],
        "attention_8bit": trial.status["features"].get("attention_8bit", {}).get("calls", 0) > 0,
        "status": trial.status,
    }
