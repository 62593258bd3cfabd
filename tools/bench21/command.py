"""Time a cached step of a seeded Qwen-Image 2.1: our modes beside eager and compiled diffusers."""

import argparse
import importlib.util
import json
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..arguments import picture_side, positive, several_of
from ..host import ToolError, describe_host, start_host
from ..recipe import HEAD_WIDTH
from ..recipe21 import FORMATS, FULL_BLOCKS, FULL_HEADS, Recipe21

JOBS = {"text": 0, "edit": 1}  # the number of references
DIFFUSERS = ("eager", "compiled")
CONTENDERS = (*DIFFUSERS, "off", "exact", "fast", "8bit")
USUAL = ("eager", "fast", "8bit", "compiled")
SIDE, TOKENS, STEPS = 1024, 64, 7
Row = dict[str, Any]


def report(
    contenders: Sequence[str] = USUAL,
    jobs: Sequence[str] = tuple(JOBS),
    *,
    blocks: int = FULL_BLOCKS,
    heads: int = FULL_HEADS,
    side: int = SIDE,
    tokens: int = TOKENS,
    steps: int = STEPS,
    format: str = "bf16",
) -> list[Row]:
    """A row for each contender and job, printed as it finishes. One that fails has `failed` in place of its figures.

    `ms` is the median of `steps` steps after a warm-up, and `seconds` all that the row took, loading included.
    """
    start_host()
    from .contenders import Contenders

    field = Contenders(Recipe21(blocks, heads, heads * HEAD_WIDTH, format), side, tokens, steps)
    rows = []
    for name in contenders:
        for job in jobs:
            started = time.perf_counter()
            try:
                row = (
                    field.diffusers(JOBS[job], name == "compiled") if name in DIFFUSERS else field.mode(JOBS[job], name)
                )
            except Exception as error:
                traceback.print_exc(limit=-6)
                row = {"failed": f"{type(error).__name__}: {error}"}
            rows.append({"job": job, "contender": name, **row, "seconds": time.perf_counter() - started})
            print(describe(rows[-1]), flush=True)
    return rows


def describe(row: Row) -> str:
    head = f"{row['job']:<5} {row['contender']:<9}"
    if "failed" in row:
        return f"{head} failed: {row['failed'].splitlines()[0]}"
    line = f"{head} {row['ms']:7.1f} ms a step, error {row['error']:.1e}, {row['seconds']:.1f} s in all"
    if "blocks" in row:
        line += "; blocks {pack} ours and {stock} stock, {replays} replays".format(**row["blocks"], **row["graphs"])
        remarks = [f"{name} fell back: {reason}" for name, reason in row["fallbacks"].items()] + row["notes"]
        line = "\n      ".join([line, *remarks])
    return line


def speed_ups(rows: Sequence[Row]) -> list[str]:
    timed = [row for row in rows if "ms" in row]
    return [
        f"{ours['job']}: {ours['contender']} is {other['ms'] / ours['ms']:.2f}x {other['contender']} diffusers"
        for ours in timed
        for other in timed
        if ours["contender"] not in DIFFUSERS and other["contender"] in DIFFUSERS and other["job"] == ours["job"]
    ]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--contenders", type=several_of(CONTENDERS), default=USUAL, help=f"any of {','.join(CONTENDERS)}, in order")
    add("--jobs", type=several_of(JOBS), default=tuple(JOBS), help="text (to image), edit (one reference), or both")
    add("--format", choices=FORMATS, default="bf16", help="how our modes' weights are stored; diffusers keeps bf16")
    add("--blocks", type=positive, default=FULL_BLOCKS, help="the model's depth (default %(default)s)")
    add("--heads", type=positive, default=FULL_HEADS, help="the model's width, in heads (default %(default)s)")
    add("--side", type=picture_side, default=SIDE, help="of picture and reference, in pixels (default %(default)s)")
    add("--tokens", type=positive, default=TOKENS, help="the prompt's length (default %(default)s)")
    add("--steps", type=positive, default=STEPS, help="timed steps, after the warm-up (default %(default)s)")
    add("--json", type=Path, metavar="FILE", help="also write the rows to this file")


def run(options: argparse.Namespace) -> int:
    if importlib.util.find_spec("diffusers") is None:
        raise ToolError("This benchmark compares with diffusers 0.43 or newer, which is not installed.")
    if options.side % 32:
        raise ToolError(f"diffusers needs a side that is a multiple of 32, and {options.side} is not.")
    start_host()
    print(describe_host(), flush=True)
    sizes = {name: getattr(options, name) for name in ("blocks", "heads", "side", "tokens", "steps", "format")}
    rows = report(options.contenders, options.jobs, **sizes)
    print(*speed_ups(rows), sep="\n")
    if options.json:
        options.json.write_text(json.dumps(rows, indent=2) + "\n", encoding="utf-8")
    return int(any("failed" in row for row in rows))
