"""Collects results, prints each as it comes, and keeps the JSON file current."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .plan import FLOOR

Record = dict[str, Any]
VARIANT = ("file", "lora", "cap", "job")
PROFILE_LINES = 20


class Report:
    def __init__(self, path: Path | None) -> None:
        self._path = path
        self.machine: Record = {}
        self.rows: list[Record] = []
        self.profiles: list[Record] = []
        self.kernels: list[Record] = []

    @property
    def failed(self) -> bool:
        return any("failed" in record for record in self.rows + self.profiles + self.kernels)

    def add_row(self, row: Record) -> None:
        self.rows.append(row)
        for each in self.rows:
            self._compare(each)
        self._save()
        cells = "  ".join(f"{name} {cell}" for name, cell in _figures(row).items() if cell)
        print("\n    ".join([f"{_title(row)}: {cells}", *_remarks(row)]), flush=True)

    def add_profile(self, profile: Record) -> None:
        self.profiles.append(profile)
        self._save()
        print("\n".join([f"Profile of {_title(profile)}", *profile_lines(profile)]), flush=True)

    def add_kernels(self, kernels: list[Record]) -> None:
        self.kernels += kernels
        self._save()
        print("\n" + table([{name: _cell(value) for name, value in kernel.items()} for kernel in kernels]), flush=True)

    def summary(self) -> str:
        rows = table([{"row": _title(row), **_figures(row)} for row in self.rows])
        return "\n".join([", ".join(f"{name} {value}" for name, value in self.machine.items()), rows])

    def _compare(self, row: Record) -> None:
        if "seconds" not in row:
            return
        if stock := self._beside(row, "stock", VARIANT):
            row["speed_up"] = stock["seconds"] / row["seconds"]
            if "times" in row:  # one of these prompts records graphs, which their median leaves out
                row["speed_up_in_all"] = sum(stock["times"]) / sum(row["times"])
        if floor := self._beside(row, FLOOR, ("job",)):
            row["to_floor"] = row["seconds"] / floor["seconds"]
        if fast := self._beside(row, "fast", VARIANT):
            row["to_fast"] = row["seconds"] / fast["seconds"]

    def _beside(self, row: Record, column: str, shared: Sequence[str]) -> Record | None:
        for other in reversed(self.rows):
            if other["column"] == column and "seconds" in other and all(other[key] == row[key] for key in shared):
                return other
        return None

    def _save(self) -> None:
        if self._path is not None:
            content = {"machine": self.machine, "rows": self.rows, "profiles": self.profiles, "kernels": self.kernels}
            self._path.parent.mkdir(parents=True, exist_ok=True)
            partial = self._path.with_name(self._path.name + ".part")
            partial.write_text(json.dumps(content, indent=1, default=str), encoding="utf-8")
            partial.replace(self._path)


def table(rows: list[dict[str, str]]) -> str:
    """Aligned text, without the columns that are empty throughout."""
    names = [name for name in {name: 0 for row in rows for name in row} if any(row.get(name) for row in rows)]
    lines = [names, *([row.get(name, "") for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _cell(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _title(row: Record) -> str:
    variant = [Path(row["file"]).name, "+LoRA" * row["lora"], f"{row['cap']:g} GiB" if row["cap"] else ""]
    return " ".join(filter(None, [*(variant if row["column"] != FLOOR else []), row["job"], row["column"]]))


def _figures(row: Record) -> dict[str, str]:
    def shown(key: str, form: str) -> str:
        return "" if row.get(key) is None else form.format(row[key])

    return {
        "time": "FAILED" if "failed" in row else shown("seconds", "{:.3f} s"),
        "speed-up": shown("speed_up", "{:.2f}x"),
        "with recording": shown("speed_up_in_all", "{:.2f}x"),
        "of fast": shown("to_fast", "{:.2f}x"),
        "of floor": shown("to_floor", "{:.2f}x"),
        "step": shown("ms_per_step", "{:.1f} ms"),
        "first": shown("first_seconds", "{:.2f} s"),
        "VRAM": shown("peak_vram_gib", "{:.2f} GiB"),
        "error": "identical" if row.get("identical") else shown("relative_error", "{:.2e}"),
        "blocks pack/stock": shown("status", "{0[blocks][pack]}/{0[blocks][stock]}"),
        "captures/replays": shown("status", "{0[graphs][captures]}/{0[graphs][replays]}"),
    }


def _remarks(row: Record) -> list[str]:
    features: dict[str, list[str]] = {}
    for feature, reason in row.get("fallbacks", {}).items():
        features.setdefault(reason, []).append(feature)
    remarks = [f"fallback of {', '.join(names)}: {reason}" for reason, names in features.items()]
    return [*remarks, *row.get("warnings", []), *([row["failed"]] if "failed" in row else [])]


def profile_lines(profile: Record, lines: int | None = PROFILE_LINES) -> list[str]:
    def ranked(entries: list[Record]) -> list[str]:
        return [f"  {e['ms']:9.2f} ms {e['calls']:7} {e['name'][:110]}" for e in entries[:lines]]

    text = []
    if kernels := profile.get("kernels"):
        text.append("  busy {busy_ms:.1f} ms of {wall_ms:.1f} ms, in {launches} launches".format(**kernels))
        text += ranked(kernels["top"])
    if python := profile.get("python"):
        text += [f"  Python, cumulative, of {python['wall_ms']:.1f} ms", *ranked(python["cumulative"])]
        text += ["  Python, own time", *ranked(python["own"])]
    return text + _remarks(profile)
