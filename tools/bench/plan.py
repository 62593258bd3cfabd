"""What can be measured: jobs, columns, and the workflow for one of each."""

import itertools
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..server.workflow import Link, Workflow

NEGATIVE_TOKENS = 6
SHORTEST_PROMPT = 17


@dataclass(frozen=True)
class Job:
    size: int
    steps: int
    cfg: float
    tokens: int
    references: int = 0


@dataclass(frozen=True)
class Column:
    """Without a `mode` there is no Speed Mode node. `without` names a switch to turn off."""

    mode: str | None = None
    without: str | None = None
    loader: str = "UNETLoader"
    sampler: str = "QwenFastSampler"
    compiled: bool = False


JOBS = {
    "lightning": Job(size=1024, steps=4, cfg=1.0, tokens=64),
    "template": Job(size=1328, steps=6, cfg=4.0, tokens=64),
    "edit": Job(size=1024, steps=4, cfg=1.0, tokens=256, references=1),
}

FLOOR = "floor"
# Columns share the stock loader's node, so that the weights load once. The last two need a copy of their own.
COLUMNS = {
    "stock": Column(sampler="KSampler"),
    "off": Column("off"),
    "exact": Column("exact"),
    "fast": Column("fast"),
    "8bit": Column("8bit"),
    "fast-ksampler": Column("fast", sampler="KSampler"),
    "no-text-qkv": Column("fast", without="fuse_text_qkv"),
    "no-kernels": Column("fast", without="native_kernels"),
    "no-graphs": Column("fast", without="cuda_graphs"),
    "fast-loader": Column("fast", loader="QwenFastLoader"),
    "compile": Column(sampler="KSampler", compiled=True),
}


@dataclass(frozen=True)
class Row:
    """`file` is a seeded format's name or a file's path, and `cap` the GiB of VRAM that the server may use."""

    job: str
    column: str
    file: str | Path = "bf16"
    lora: bool = False
    cap: float | None = None


def new_lengths(tokens: int) -> Iterator[int]:
    """Every other text length once, nearest first and from both sides, so that the mean stays where it is."""
    for distance in itertools.count(1):
        yield tokens + distance
        if tokens - distance >= SHORTEST_PROMPT:
            yield tokens - distance


def add_weights(flow: Workflow, column: Column, file: str, lora: str | None) -> Link:
    is_gguf = file.endswith(".gguf") and column.loader == "UNETLoader"
    model = flow.add("loader", "UnetLoaderGGUF", unet_name=file) if is_gguf else flow.load(file, column.loader)
    return flow.lora(model, lora) if lora else model


def add_speed_up(flow: Workflow, column: Column, model: Link) -> Link:
    if column.compiled:
        return flow.add("compile", "TorchCompileModel", model=model, backend="inductor")
    if column.mode is None:
        return model
    return flow.speed_mode(model, column.mode, **({column.without: False} if column.without else {}))


def add_sampling(
    flow: Workflow, column: Column, model: Link, job: Job, tokens: int, seed: int, profiler: str | None = None
) -> Link:
    references = ",".join([f"{job.size}x{job.size}"] * job.references)
    edit: dict[str, Any] = {"references": references, "method": "index_timestep_zero"} if references else {}
    empty = flow.empty_latent(job.size, job.size)
    latent = flow.sample(
        model,
        column.sampler,
        positive=flow.conditioning("positive", tokens, seed, nonce=uuid.uuid4().hex, **edit),
        negative=flow.conditioning("negative", NEGATIVE_TOKENS, **edit),
        latent_image=flow.add("start", "StartProfile", latent=empty, profiler=profiler) if profiler else empty,
        seed=seed,
        steps=job.steps,
        cfg=job.cfg,
    )
    if profiler:
        flow.add("stop", "StopProfile", latent=latent)
    elif column.mode is not None and column.sampler == "KSampler":
        flow.status(model, latent)
    return latent
