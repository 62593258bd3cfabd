"""Checks the workflows, lays out their files while the servers start, and runs the contenders or the soak."""

import argparse
import importlib.util
import itertools
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from ...api_workflows.client import Json
from ..host import SHARED_MEMORY, ToolError, comfyui_path, has_nvidia_gpu, shared_memory_holds, start_host
from ..worker import Cache
from . import contenders, files, graph, pictures, prompts
from .contenders import CONTENDERS, STOCK
from .report import LOG, Report
from .runner import PROFILERS, Job, Runner
from .servers import Servers, cap_vram, link_files
from .soak import Soak
from .soak_plan import plan_laps

SMALLEST_SIDE, SIDE_STEP = 512, 32
NOT_IN_A_SOAK = ("contenders", "profile", "warm_up", "restarts", "sizes", "serve")


class Input(NamedTuple):
    """A prompt that needs pictures. Without a `size`, they have that of the workflow's own."""

    workflow: Json
    number: int
    size: tuple[int, int] | None


class Prepared(NamedTuple):
    servers: Servers
    seeded: Mapping[files.Wanted, Path]
    weights: str


def run_timing(options: argparse.Namespace) -> int:
    jobs = _jobs(options)
    names = sorted(dict.fromkeys(options.contenders or CONTENDERS), key=lambda name: name != STOCK)
    _check(options, names)
    count = sum(len(jobs) if name in options.profile or options.serve else 1 for name in names) + options.warm_up
    restarts = [job.restarted(number + 1) for number in range(options.restarts or 0) for job in jobs]
    inputs = [
        Input(job.workflow, number, _square(job.sides.get(number, options.size)))
        for job in jobs
        for number in (*job.timed, *job.profiled, *job.queued)
    ]
    with _prepare(options, inputs, count + len(restarts) * len(names)) as prepared, ExitStack() as stack:
        compiled = "empty" if options.cold else "from warm-up" if options.warm_up else "as found"
        report = Report(options.output, {"files": prepared.weights, "kernel cache": compiled})
        if any(options.vram):
            from .card import copy_bandwidth  # which loads PyTorch while the servers are still starting

            report.set_bandwidth(copy_bandwidth())
        runner = Runner(prepared.servers, report, prepared.seeded, options.timeout)
        stack.callback(lambda: print(f"\n{report.text()}", flush=True))
        if options.warm_up:
            runner.warm_up(names, jobs)
        for name in names:
            runner.run(name, jobs, profile=name in options.profile)
        for job, name in itertools.product(restarts, names):
            runner.run(name, [job], profile=False)
    return int(report.failed)


def run_soak(options: argparse.Namespace) -> int:
    workflows = _read(options.workflows)
    _check(options, CONTENDERS)
    (vram,) = options.vram or [None]
    laps = plan_laps(workflows, options.soak, options.size or SMALLEST_SIDE)
    inputs = [Input(workflows[prompt.workflow], prompt.number, prompt.size) for prompt in itertools.chain(*laps)]
    with _prepare(options, inputs, 1) as prepared, ExitStack() as stack:
        from .card import Card  # which loads PyTorch while the server is still starting

        server = stack.enter_context(prepared.servers.new())
        if options.output:
            options.output.mkdir(parents=True, exist_ok=True)
            stack.callback(lambda: (options.output / LOG).write_text(server.log_text(), encoding="utf-8"))
        for workflow in workflows.values():
            link_files(server, workflow, prepared.seeded)
        card = Card()
        cap_vram(server, card, vram)
        run = Soak(server.client, workflows, bool(vram), options.timeout)
        run.run(laps)
    return int(bool(run.failures))


@contextmanager
def _prepare(options: argparse.Namespace, inputs: Sequence[Input], server_count: int) -> Iterator[Prepared]:
    wanted = list(dict.fromkeys(file for prompt in inputs for file in files.wanted(prompt.workflow)))
    models = _models_folder(options, wanted)
    seeded = {} if models else {file: files.seeded_for(file, options.blocks) for file in wanted}
    weights = str(models or "seeded") + (f" with {options.blocks} blocks" if options.blocks else "")
    print(f"Files: {weights}.", flush=True)
    room = shared_memory_holds(sum(file.most_bytes for file in set(seeded.values())))
    parent = options.scratch or (SHARED_MEMORY if room and not options.keep else None)
    with tempfile.TemporaryDirectory(prefix="qwen-fast-bench-", dir=parent) as name:
        scratch = Path(name).absolute()
        kept, input_folder = (options.keep or scratch).absolute(), scratch / "input"
        input_folder.mkdir()
        flags = ["--input-directory", str(input_folder), *(["--models-directory", str(models)] if models else [])]
        cache = Cache(scratch / "cache") if options.warm_up else None
        tuning = cache.user_folder / "qwen_fast" if cache else None if options.cold else kept / "tuning"
        with Servers(server_count, flags + options.flags, tuning, cache) as servers:
            servers.start()
            with ThreadPoolExecutor() as pool:
                sizes = _picture_sizes(inputs, models)
                written = pool.map(pictures.write_picture, (input_folder / name for name in sizes), sizes.values())
                seed_files(seeded.values(), kept)
                list(written)
            yield Prepared(servers, {file: kept / content.file_name for file, content in seeded.items()}, weights)


def _read(paths: Sequence[Path]) -> dict[str, Json]:
    """By the names that are shown."""
    workflows = {}
    for path in dict.fromkeys(paths):
        workflow = graph.read(path)
        if not graph.samplers(contenders.stock(workflow)):
            raise ToolError(f"{path} has no sampler whose latent is used, such as KSampler or SamplerCustomAdvanced.")
        is_ambiguous = any(other.stem == path.stem and other != path for other in paths)
        workflows[str(path) if is_ambiguous else path.stem] = workflow
    return workflows


def _jobs(options: argparse.Namespace) -> list[Job]:
    """No two share a prompt's number, so none finds its text's length or its pictures remembered."""
    workflows = _read(options.workflows)
    rotation = 2 * [(options.size or SMALLEST_SIDE) + SIDE_STEP * step for step in range(options.sizes or 0)]
    counts = (1 + (len(rotation) or options.repeats), len(PROFILERS) if options.profile else 0, options.serve or 0)
    jobs = []
    for index, (vram, name) in enumerate(itertools.product(dict.fromkeys(options.vram or [None]), workflows)):
        ends = itertools.accumulate(counts, initial=index * sum(counts))
        timed, profiled, queued = itertools.starmap(range, itertools.pairwise(ends))
        sides = dict(zip(timed[1:], rotation, strict=False))
        workflow = prompts.resized(workflows[name], options.size) if options.size else workflows[name]
        jobs.append(Job(name, workflow, vram, timed, profiled, queued, sides))
    return jobs


def _check(options: argparse.Namespace, names: Sequence[str]) -> None:
    if options.soak and (given := [name for name in NOT_IN_A_SOAK if getattr(options, name)]):
        raise ToolError(f"--soak does not go with --{given[0].replace('_', '-')}.")
    if options.soak and len(options.vram) > 1:
        raise ToolError("--soak takes one size in --vram.")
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


def seed_files(contents: Iterable[files.Seeded], folder: Path) -> None:
    paths = {seeded: folder / seeded.file_name for seeded in contents}
    if absent := {seeded: path for seeded, path in paths.items() if not path.is_file()}:
        start_host(["--cpu"])
        from .seeding import write_files

        write_files(absent)


def _square(side: int | None) -> tuple[int, int] | None:
    return (side, side) if side else None


def _picture_sizes(inputs: Iterable[Input], models: Path | None) -> dict[str, tuple[int, int]]:
    """By file name. With the user's models, a new picture has the size of the one in their input folder."""
    sizes = {}
    for workflow, number, size in inputs:
        for index, own in enumerate(prompts.pictures(workflow).values()):
            own_size = pictures.size_of(models.parent / "input" / own) if models else pictures.USUAL_SIZE
            sizes[prompts.picture_name(number, index)] = size or own_size
    return sizes
