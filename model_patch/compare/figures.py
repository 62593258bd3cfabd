"""The figures of a comparison, as data and as text."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .trials import STOCK, Trial

Row = dict[str, Any]
Report = dict[str, Any]
SCHEMA = 1
HEADINGS = ("mode", "time", "speed-up", "peak VRAM", "pixel MAE", "PSNR")
LEGEND = (
    "Time is sampling alone, after a warm-up. MAE is in levels of 0 to 255.\n"
    "Peak VRAM is all that was in use on the card, by any program, with only this model loaded."
)


def build(trials: Mapping[str, Trial], pictures: Mapping[str, Tensor], errors: Mapping[str, str]) -> Report:
    stock = trials[STOCK]
    rows: list[Row] = [
        {
            "mode": mode,
            "seconds": round(trial.seconds, 4),
            "speedup": round(stock.seconds / trial.seconds, 3),
            "peak_vram_gib": None if trial.peak_bytes is None else round(trial.peak_bytes / 2**30, 2),
            "identical": torch.equal(trial.latent, stock.latent),
            **pixel_error(pictures[mode], pictures[STOCK]),
            "status": trial.status,
        }
        for mode, trial in trials.items()
    ]
    rows += [{"mode": mode, "error": error} for mode, error in errors.items()]
    return {"schema": SCHEMA, "device": stock.status["device"], "pictures": len(pictures[STOCK]), "rows": rows}


def pixel_error(pictures: Tensor, stock: Tensor) -> dict[str, float | None]:
    """Over all pictures and channels. Equal pixels have an infinite PSNR, which JSON can only give as null."""
    pairs = zip(pictures, stock, strict=True)
    counts = sum(
        ((a.short() - b.short()).abs().flatten().bincount(minlength=256) for a, b in pairs), torch.zeros(256).long()
    )
    shares, levels = counts.double() / stock.numel(), torch.arange(256).double()
    squared = float(shares @ levels**2)
    return {"mae": float(shares @ levels), "psnr": 10 * math.log10(255**2 / squared) if squared else None}


def captions(row: Row) -> tuple[str, str]:
    """What the sheet says above a picture, and above its difference map."""
    mode, time, speedup, _, mae, psnr = _cells(row)
    if mode == STOCK:
        return f"{mode}   {time}", ""
    difference = f"MAE {mae}   PSNR {psnr}" if row["psnr"] is not None else psnr
    return f"{mode}   {time}   {speedup}{'   fell back' if _fallbacks(row) else ''}", difference


def as_text(report: Report) -> str:
    table = [HEADINGS, *(_cells(row) for row in report["rows"] if "error" not in row)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
    remarks = [remark for row in report["rows"] for remark in _remarks(row)]
    return "\n".join([f"Qwen Speed Compare on {report['device']}", "", *lines, "", *remarks, LEGEND])


def _cells(row: Row) -> tuple[str, ...]:
    vram = "-" if row["peak_vram_gib"] is None else f"{row['peak_vram_gib']:.1f} GiB"
    same = "identical" if row["identical"] else "same pixels"
    error = (f"{row['mae']:.2f}", same if row["psnr"] is None else f"{row['psnr']:.1f} dB")
    timing = (f"{row['seconds']:.2f} s", f"{row['speedup']:.2f}x")
    return (row["mode"], *timing, vram, *(("-", "-") if row["mode"] == STOCK else error))


def _fallbacks(row: Row) -> dict[str, list[str]]:
    """Feature names by their reason and fix."""
    found: dict[str, list[str]] = {}
    for name, feature in row["status"]["features"].items():
        if feature["state"] == "fallback":
            found.setdefault(f"{feature['reason']}. {feature.get('fix', '')}".rstrip(), []).append(name)
    return found


def _remarks(row: Row) -> Iterator[str]:
    if "error" in row:
        yield f"{row['mode']} failed: {row['error']}"
        return
    for why, names in _fallbacks(row).items():
        yield f"{row['mode']}: {', '.join(names)} fell back: {why}"
    for note in row["status"].get("notes", ()):
        yield f"{row['mode']}: {note}"
