"""Checks the workflows, lays out their files while the servers start, and runs each contender."""

import argparse
import importlib.util
import itertools
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from ...host import SHARED_MEMORY, ToolError, comfyui_path, has_nvidia_gpu, shared_memory_holds, start_host
from ...worker import Cache
from . import contenders, files, graph, pictures, prompts
from .contenders import CONTENDERS, STOCK
from .report import Report
from .runner import PROFILERS, Job, Runner
from .servers import Servers

SMALLEST_SIDE, SIDE_STEP = 512, 32


def run(options: argparse.Namespace) -> int:
    jobs = _jobs(options)
    names = sorted(dict.fromkeys(options.contenders or CONTENDERS), key=lambda name: name != STOCK)
    _check(options, names)
    wanted = [file for job in jobs for file in files.wanted(job.workflow)]
    models = _models_folder(options, wanted)
    seeded = {} if models else {file: files.seeded_for(file, options.blocks) for file in wanted}
    weights = str(models or "seeded") + (f" with {options.blocks} blocks" if options.blocks else "")
    print(f"Files: {weights}.", flush=True)
    compiled = "empty" if options.cold else "from warm-up" if options.warm_up else "as found"
    report = Report(options.output, {"files": weights, "kernel cache": compiled})
    with ExitStack() as stack:
        room = shared_memory_holds(sum(file.most_bytes for file in set(seeded.values())))
        parent = options.scratch or (SHARED_MEMORY if room and not options.keep else None)
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="qwen-fast-bench-", dir=parent)))
        kept, inputs = (options.keep or scratch).absolute(), scratch.absolute() / "input"
        inputs.mkdir()
        flags = ["--input-directory", str(inputs), *(["--models-directory", str(models)] if models else [])]
        count = sum(len(jobs) if name in options.profile or options.serve else 1 for name in names)
        cache = Cache(scratch.absolute() / "cache") if options.warm_up else None
        tuning = cache.user_folder / "qwen_fast" if cache else None if options.cold else kept / "tuning"
        servers = stack.enter_context(Servers(count + bool(cache), flags + options.flags, tuning, cache))
        servers.start()
        with ThreadPoolExecutor() as pool:
            sizes = _picture_sizes(jobs, options, models)
            written = pool.map(pictures.write_picture, (inputs / name for name in sizes), sizes.values())
            _seed(seeded.values(), kept)
            list(written)
        if any(options.vram):  # which also loads PyTorch while the servers are still starting
            from ..card import copy_bandwidth

            report.set_bandwidth(copy_bandwidth())
        links = {file: kept / content.file_name for file, content in seeded.items()}
        runner = Runner(servers, report, links, options.timeout)
        stack.callback(lambda: print(f"\n{report.text()}", flush=True))
        if cache:
            runner.warm_up(names, jobs)
        for name in names:
            runner.run(name, jobs, profile=name in options.profile)
    return int(report.failed)


def _jobs(options: argparse.Namespace) -> list[Job]:
    """No two share a prompt's number, so none finds its text's length or its pictures remembered."""
    paths, workflows = list(dict.fromkeys(options.workflows)), {}
    for path in paths:
        workflow = graph.read(path)
        if not graph.samplers(contenders.stock(workflow)):
            raise ToolError(f"{path} has no sampler whose latent is used, such as KSampler or SamplerCustomAdvanced.")
        name = path.stem if [other.stem for other in paths].count(path.stem) == 1 else str(path)
        workflows[name] = prompts.resized(workflow, options.size) if options.size else workflow
    rotation = 2 * [(options.size or SMALLEST_SIDE) + SIDE_STEP * step for step in range(options.sizes or 0)]
    counts = (1 + (len(rotation) or options.repeats), len(PROFILERS) if options.profile else 0, options.serve or 0)
    jobs = []
    for index, (vram, name) in enumerate(itertools.product(dict.fromkeys(options.vram or [None]), workflows)):
        ends = itertools.accumulate(counts, initial=index * sum(counts))
        timed, profiled, queued = itertools.starmap(range, itertools.pairwise(ends))
        sides = dict(zip(timed[1:], rotation, strict=False))
        jobs.append(Job(name, workflows[name], vram, timed, profiled, queued, sides))
    return jobs


def _check(options: argparse.Namespace, names: Sequence[str]) -> None:
    if absent := set(options.profile) - set(names):
        raise ToolError(f"--profile names {', '.join(sorted(absent))}, and the contenders are {', '.join(names)}.")
    if options.profile and not options.output:
        raise ToolError("--profile needs --output DIR for its text.")
    if options.cold and options.warm_up:
        raise ToolError("--cold does not go with --warm-up.")
    if options.serve and (options.profile or any(options.vram)):
        raise ToolError("--serve does not go with --profile or --vram.")
    if options.serve and importlib.util.find_spec("ray") is None:
        raise ToolError("--serve needs Ray Serve, which Qwen Fast's extra serve installs.")
    if any(options.vram) and not has_nvidia_gpu():
        raise ToolError("--vram needs an NVIDIA card.")
    if options.models and (options.blocks or options.keep):
        raise ToolError("--blocks and --keep are for seeded files, and --models gives real ones.")


def _models_folder(options: argparse.Namespace, wanted: Sequence[files.Wanted]) -> Path | None:
    """None for seeded files."""
    if options.blocks or options.keep:
        return None
    models = Path(options.models or comfyui_path() / "models").absolute()
    absent = files.missing(wanted, models)
    if models.is_dir() and not absent:
        return models
    lack = f"{models} lacks {', '.join(absent)}." if models.is_dir() else f"There is no folder {models}."
    if options.models:
        raise ToolError(lack)
    print(lack, flush=True)
    return None


def _seed(contents: Iterable[files.Seeded], folder: Path) -> None:
    paths = {seeded: folder / seeded.file_name for seeded in contents}
    if absent := {seeded: path for seeded, path in paths.items() if not path.is_file()}:
        start_host(["--cpu"])
        from .seeding import write_files

        write_files(absent)


def _picture_sizes(jobs: Sequence[Job], options: argparse.Namespace, models: Path | None) -> dict[str, tuple[int, int]]:
    """By file name. With the user's models, a new picture has the size of the one in their input folder."""
    sizes = {}
    for job in jobs:
        for key, own in prompts.pictures(job.workflow).items():
            size = pictures.size_of(models.parent / "input" / own) if models else pictures.USUAL_SIZE
            for number in (*job.timed, *job.profiled, *job.queued):
                name = prompts.pictures(prompts.numbered(job.workflow, number))[key]
                side = job.sides.get(number, options.size)
                sizes[name] = (side, side) if side else size
    return sizes
