"""Time whole prompts in a real ComfyUI server: stock beside each mode, each switch and the floor."""

import argparse
import itertools
import shlex
from pathlib import Path

from ..arguments import picture_side, positive, several_of, several_positive
from ..host import ToolError
from ..recipe import FORMATS, FULL_BLOCKS, GGUF_FORMATS
from ..server.client import DEFAULT_TIMEOUT
from .kernels import measure_kernels
from .plan import COLUMNS, FLOOR, JOBS, Row
from .runner import Bench

DEFAULT_COLUMNS = "floor,stock,exact,fast,8bit,fast-ksampler,no-text-qkv,no-kernels,no-graphs"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--jobs", type=several_of(JOBS), default=",".join(JOBS), help="default: %(default)s")
    add(
        "--columns",
        type=several_of([FLOOR, *COLUMNS]),
        default=DEFAULT_COLUMNS,
        help="default: %(default)s; also off, and two that load the file again: fast-loader, compile",
    )
    weights = parser.add_mutually_exclusive_group().add_argument
    formats = [*FORMATS, *GGUF_FORMATS]
    weights("--formats", type=several_of(formats), default="bf16", help=f"seeded files, of: {', '.join(formats)}")
    weights("--file", type=Path, help="your own diffusion model, in place of seeded files")
    add("--lora", action="store_true", help="also with a rank-64 LoRA on every block")
    add("--vram", type=several_positive, default=[], metavar="GIB,...", help="also with VRAM capped to these sizes")
    add("--profile", type=several_of(COLUMNS), default=[], metavar="COLUMN,...", help="profile these columns")
    add("--kernels", action="store_true", help="also time each kernel; with --columns '', only those")
    add("--blocks", type=positive, default=FULL_BLOCKS, help="of seeded files and the floor; default: %(default)s")
    add("--size", type=picture_side, metavar="PIXELS", help="a picture size for every job, in place of its own")
    add("--repeats", type=positive, default=3, help="timed prompts in a row; default: %(default)s")
    add("--json", type=Path, metavar="FILE", help="write the results here, after every row")
    add("--log", type=Path, metavar="FILE", help="keep the server's log here")
    add("--scratch", type=Path, metavar="DIR", help="where seeded files go; default: shared memory if they fit")
    add("--flags", type=shlex.split, default=[], help="for ComfyUI, such as --flags='--disable-cuda-malloc'")
    add("--timeout", type=positive, default=DEFAULT_TIMEOUT, metavar="SECONDS", help="for one prompt")


def run(options: argparse.Namespace) -> int:
    if options.file is not None and not options.file.is_file():
        raise ToolError(f"There is no file {options.file}.")
    settings = ("blocks", "repeats", "size", "json", "log", "scratch", "flags", "timeout")
    bench = Bench(**{name: getattr(options, name) for name in settings})
    if options.jobs and (options.columns or options.profile):
        with bench:
            _measure_all(bench, options)
        print("\n" + bench.report.summary(), flush=True)
    if options.kernels:
        bench.report.add_kernels(measure_kernels(options.flags))
    return int(bench.report.failed)


def _measure_all(bench: Bench, options: argparse.Namespace) -> None:
    if FLOOR in options.columns:  # first, while the server starts
        for job in options.jobs:
            bench.measure(Row(job, FLOOR))
    columns = sorted((name for name in options.columns if name != FLOOR), key=lambda name: name != "stock")
    files = [options.file] if options.file else options.formats
    for file, cap, lora in itertools.product(files, [None, *options.vram], [False, True][: 1 + options.lora]):
        for column, job in itertools.product(sorted(columns, key=_copy_of_weights), options.jobs):
            bench.measure(Row(job, column, file, lora, cap))
        for column, job in itertools.product(options.profile, options.jobs):
            bench.profile(Row(job, column, file, lora, cap))


def _copy_of_weights(name: str) -> tuple[bool, bool]:
    return COLUMNS[name].compiled, COLUMNS[name].loader != "UNETLoader"
