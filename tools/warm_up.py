"""Compile and tune all that some workflows need, into a folder that a server can start with."""

import argparse
import time
from collections.abc import Mapping
from contextlib import closing

from ..api_workflows.client import PromptError
from .host import ToolError
from .worker import Cache, Job, Setup, Worker


def add_arguments(parser: argparse.ArgumentParser) -> None:
    Setup.add_arguments(parser, needs_cache=True)
    modes = ("off", "exact", "fast", "8bit")
    parser.add_argument("--mode", choices=modes, help="set the switch, QwenFast.Mode, for servers that use the folder")


def run(options: argparse.Namespace) -> int:
    setup = Setup.of(options)
    jobs, cache = read_jobs(options, setup), Cache(options.cache)
    before = cache.kernels()
    print("Starting ComfyUI on loopback.", flush=True)
    with closing(Worker(setup)) as worker:
        if options.mode:
            worker.set_switch(options.mode)
        run_each(worker, jobs)
        counters = worker.status()["counters"]
    runs = ", ".join(f"{count} {verdict}" for verdict, count in counters["runs"].items())
    print(f"Runs: {runs}." if runs else "No sampler ran in a speed mode, so nothing was compiled for one. See --mode.")
    if counters["fallbacks"]:
        print(f"These fell back, and may not be compiled: {', '.join(counters['fallbacks'])}. Try qwen-fast doctor.")
    print(f"Kernels in {cache.folder}: {cache.kernels()}. New: {cache.kernels() - before}.")
    return 0


def read_jobs(options: argparse.Namespace, setup: Setup) -> dict[str, Job]:
    return {str(path): Job.read(path, setup.comfyui) for path in options.workflows}


def run_each(worker: Worker, jobs: Mapping[str, Job]) -> None:
    for name, job in jobs.items():
        start = time.perf_counter()
        try:
            worker.run(job)
        except PromptError as error:
            raise ToolError(f"{name}: {error}") from None
        print(f"{name} took {time.perf_counter() - start:.1f} s.", flush=True)
