"""Time a workflow, or the sampler alone, in a real ComfyUI server: stock beside each mode."""

import argparse
import itertools
import json
import shlex
from pathlib import Path

from ...api_workflows.client import DEFAULT_TIMEOUT
from ..arguments import count, picture_side, positive, several_of, vram_sizes
from ..host import ToolError
from ..recipe import FORMATS, FULL_BLOCKS, GGUF_FORMATS, KITCHEN_FORMATS
from .in_host import measure_in_host
from .plan import COLUMNS, FLOOR, JOBS, Row
from .runner import Bench
from .workflows.contenders import CONTENDERS

DEFAULT_COLUMNS = "floor,stock,exact,fast,8bit,fast-ksampler,no-text-qkv,no-kernels,no-graphs"
WITH_WORKFLOWS = ("contenders", "models", "keep", "cold", "warm_up", "sizes", "serve", "output")
WITHOUT_WORKFLOWS = ("jobs", "columns", "formats", "file", "lora", "kernels", "vae", "json", "log")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("workflows", type=Path, nargs="*", metavar="WORKFLOW.json", help="in API format; with none, the sampler alone")
    add(
        "--vram",
        type=vram_sizes,
        default=[],
        metavar="GIB,...",
        help="for a workflow, leave this much free, such as all,11; else also with VRAM capped to these sizes",
    )
    add("--profile", type=several_of(COLUMNS), default=[], metavar="NAME,...", help="contenders or columns to profile")
    add("--blocks", type=positive, help="of seeded models and the floor; default: all")
    add("--size", type=picture_side, metavar="PIXELS", help="a picture size for every job, in place of its own")
    add("--repeats", type=count, default=3, help="timed prompts after the first; default: %(default)s")
    add("--scratch", type=Path, metavar="DIR", help="where seeded files go; default: shared memory if they fit")
    add("--flags", type=shlex.split, default=[], help="for ComfyUI, such as --flags='--disable-cuda-malloc'")
    add("--timeout", type=positive, default=DEFAULT_TIMEOUT, metavar="SECONDS", help="for one prompt")

    add = parser.add_argument_group("with a workflow").add_argument
    add("--contenders", type=several_of(CONTENDERS), metavar="NAME,...", help=f"default: {','.join(CONTENDERS)}")
    add("--models", type=Path, metavar="DIR", help="a models folder; default: ComfyUI's, or else seeded files")
    add("--keep", type=Path, metavar="DIR", help="use seeded files, and keep them and the tuning here for next time")
    add("--cold", action="store_true", help="start each server with no compiled kernel and no tuning")
    add("--warm-up", action="store_true", help="start each server with only what qwen-fast warm-up has compiled")
    add("--sizes", type=positive, metavar="N", help="the later prompts go twice through N sizes, from --size or 512 up")
    add("--serve", type=positive, metavar="N", help="also queue N prompts at once: directly, and through serve")
    add("--output", type=Path, metavar="DIR", help="for the report, the profiles and the servers' logs")

    sampler = parser.add_argument_group("the sampler alone")
    add = sampler.add_argument
    add("--jobs", type=several_of(JOBS), default=",".join(JOBS), help="default: %(default)s")
    add(
        "--columns",
        type=several_of([FLOOR, *COLUMNS]),
        default=DEFAULT_COLUMNS,
        help="default: %(default)s; also off, and two that load the file again: fast-loader, compile",
    )
    weights = sampler.add_mutually_exclusive_group().add_argument
    formats = [*FORMATS, *KITCHEN_FORMATS, *GGUF_FORMATS]
    weights("--formats", type=several_of(formats), default="bf16", help=f"seeded files, of: {', '.join(formats)}")
    weights("--file", type=Path, help="your own diffusion model, in place of seeded files")
    add("--lora", action="store_true", help="also with a rank-64 LoRA on every block")
    add("--kernels", action="store_true", help="also time each kernel; with --columns '', only those")
    add("--vae", action="store_true", help="in place of the sampler, time Qwen Fast VAE beside stock's")
    add("--json", type=Path, metavar="FILE", help="write the results here, after every row")
    add("--log", type=Path, metavar="FILE", help="keep the server's log here")


def run(options: argparse.Namespace) -> int:
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    defaults = parser.parse_args([])
    for name in WITHOUT_WORKFLOWS if options.workflows else WITH_WORKFLOWS:
        if getattr(options, name) != getattr(defaults, name):
            raise ToolError(
                f"--{name.replace('_', '-')} {'does not go with' if options.workflows else 'needs'} a workflow."
            )
    if options.vae:
        return _time_the_vae(options)
    if not options.workflows:
        return _time_the_sampler(options)
    from .workflows import command  # which needs NumPy and Pillow

    return command.run(options)


def _time_the_vae(options: argparse.Namespace) -> int:
    records = measure_in_host("vae", options.flags)
    if options.json:
        options.json.write_text(json.dumps(records, indent=1), encoding="utf-8")
    if failed := next((record["failed"] for record in records if "failed" in record), None):
        raise ToolError(failed)
    return 0


def _time_the_sampler(options: argparse.Namespace) -> int:
    if not options.repeats:
        raise ToolError("--repeats 0 needs a workflow.")
    options.blocks = options.blocks or FULL_BLOCKS
    if options.file is not None and not options.file.is_file():
        raise ToolError(f"There is no file {options.file}.")
    settings = ("blocks", "repeats", "size", "json", "log", "scratch", "flags", "timeout")
    bench = Bench(**{name: getattr(options, name) for name in settings})
    if options.jobs and (options.columns or options.profile):
        with bench:
            _measure_all(bench, options)
        print("\n" + bench.report.summary(), flush=True)
    if options.kernels:
        bench.report.add_kernels(measure_in_host("kernel_cases", options.flags))
    return int(bench.report.failed)


def _measure_all(bench: Bench, options: argparse.Namespace) -> None:
    if FLOOR in options.columns:  # first, while the server starts
        for job in options.jobs:
            bench.measure(Row(job, FLOOR))
    columns = sorted((name for name in options.columns if name != FLOOR), key=lambda name: name != "stock")
    files = [options.file] if options.file else options.formats
    caps = dict.fromkeys([None, *options.vram])
    for file, cap, lora in itertools.product(files, caps, [False, True][: 1 + options.lora]):
        for column, job in itertools.product(sorted(columns, key=_copy_of_weights), options.jobs):
            bench.measure(Row(job, column, file, lora, cap))
        for column, job in itertools.product(options.profile, options.jobs):
            bench.profile(Row(job, column, file, lora, cap))


def _copy_of_weights(name: str) -> tuple[bool, bool]:
    return COLUMNS[name].compiled, COLUMNS[name].loader != "UNETLoader"
