"""Measures rows, in any order, against one server."""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...api_workflows.client import DEFAULT_TIMEOUT, Result, ServerError
from ..host import GIB, gguf_loader_path
from ..recipe import FULL_BLOCKS
from ..server import Server
from ..server.workflow import Link, Workflow
from .plan import COLUMNS, FLOOR, JOBS, Job, Row, add_sampling, add_speed_up, add_weights, new_lengths
from .report import Record, Report

if TYPE_CHECKING:
    from .card import Card

PROFILERS = ("kernels", "python")
WARM_UP_SEED = 1
PAGE_IN = Job(size=64, steps=1, cfg=1.0, tokens=8)


class Bench:
    """A context manager. A change of file, LoRA or cap costs a load, so group rows by those, with `stock` first.

    `size` replaces every job's picture size, and `flags` go to ComfyUI. `timeout` is for one prompt.
    Modules that import torch are imported late, so that they load while the server does.
    """

    _source: Hashable  # the file that the server has loaded, and how
    _paged_in: tuple[bool, float | None] | None  # the LoRA and cap with which the weights last went to the card
    _warm: Row | None

    def __init__(
        self,
        *,
        blocks: int = FULL_BLOCKS,
        repeats: int = 3,
        size: int | None = None,
        json: Path | None = None,
        log: Path | None = None,
        scratch: Path | None = None,
        flags: Sequence[str] = (),
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        self.report = Report(json)
        self._blocks, self._repeats, self._size, self._timeout = blocks, repeats, size, timeout
        self._log, self._scratch, self._flags = log, scratch, flags
        self._seeds = itertools.count(WARM_UP_SEED + 1)
        self._lengths: dict[Job, Iterator[int]] = {}
        self._stock_latents: dict[Row, Record] = {}
        self._card: Card | None = None
        self._cap: float | None = None
        self._forget_server_state()

    def __enter__(self) -> "Bench":
        with ExitStack() as stack:
            after_server = stack.enter_context(ExitStack())
            self.server = stack.enter_context(Server(self._flags, log=self._log))
            from .files import Files

            self._files = Files(self._blocks, self._scratch)
            after_server.callback(self._files.close)
            after_server.callback(self._set_cap, None)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def measure(self, row: Row) -> Record:
        """One warm-up and the timed prompts. A failure is recorded under `failed`, and the server is left usable."""
        record = self._attempt(row, self._measure_floor if row.column == FLOOR else self._measure_prompts)
        self.report.add_row(record)
        return record

    def profile(self, row: Row, profilers: Sequence[str] = PROFILERS) -> Record:
        """One more prompt under each profiler. CUDA's profiler stays attached, and may slow later rows."""
        record = self._attempt(row, lambda row: self._profile(row, profilers))
        self.report.add_profile(record)
        return record

    def _attempt(self, row: Row, work: Callable[[Row], Record]) -> Record:
        record: Record = dataclasses.asdict(row) | {"file": str(row.file)}
        try:
            return record | work(row)
        except Exception as error:
            if isinstance(error, ServerError) and self._card is None:
                raise  # a server that never started will not start for the next row
            self._warm = None
            # After a CUDA error a process cannot use the card again.
            if isinstance(error, ServerError) or "CUDA error" in str(error):
                self.server.restart()
                self._forget_server_state()
            return record | {"failed": f"{type(error).__name__}: {error}"}

    def _forget_server_state(self) -> None:
        self._source = self._paged_in = self._warm = None
        self._profiled = False

    def _measure_floor(self, row: Row) -> Record:
        from .floor import floor_seconds

        self._set_cap(None)
        job = self._job(row)
        seconds = floor_seconds(job, self._blocks, self._repeats)
        return {"seconds": seconds, "ms_per_step": 1e3 * seconds / job.steps}

    def _measure_prompts(self, row: Row) -> Record:
        job = self._job(row)
        load_seconds = self._prepare(row)
        lengths = [self._new_length(row) for _ in range(self._repeats)]
        assert self._card is not None
        with self._card.watch() as readings:
            first = self._warm_up(row)
            timed = [self._prompt(row, tokens, next(self._seeds)) for tokens in lengths]
        seconds = statistics.median(result.seconds for result in timed)
        return {
            "seconds": seconds,
            "ms_per_step": 1e3 * seconds / job.steps,
            "times": [result.seconds for result in timed],
            "tokens": lengths,
            "first_seconds": first.seconds,
            "load_seconds": load_seconds,
            "peak_vram_gib": max(readings, default=None),
            "warnings": _warnings(first, timed) + ["timed after CUDA's profiler was attached"] * self._profiled,
            **self._error(row, first.outputs["sink"]["latent"][0]),
            **_statuses([first, *timed]),
        }

    def _profile(self, row: Row, profilers: Sequence[str]) -> Record:
        if self._warm != row:
            self._prepare(row)
            self._warm_up(row)
        record = {}
        # Python's goes first, while CUDA's does not yet slow the launches.
        for profiler in sorted(profilers, reverse=True):
            self._profiled |= profiler == "kernels"
            result = self._prompt(row, self._new_length(row), next(self._seeds), profiler)
            record[profiler] = result.outputs["stop"]["profile"][0]
        return record

    def _prepare(self, row: Row) -> float:
        """Bring the row's weights in, so that no column's first prompt pays for loading. Returns the time it took."""
        start = time.perf_counter()
        column = COLUMNS[row.column]
        self._use_file(row)
        if row.lora:
            self._lora = self.server.add_model("loras", self._files.lora())
        if self._card is None:
            self._card = self._meet_server()
        self._set_cap(row.cap)
        self.server.client.post("/helpers/address_range", {"bytes": row.cap and int(row.cap * GIB)})
        if self._paged_in != (row.lora, row.cap) and column.loader == "UNETLoader" and not column.compiled:
            flow, model = self._model(dataclasses.replace(row, column="stock"))
            flow.sink(add_sampling(flow, COLUMNS["stock"], model, PAGE_IN, PAGE_IN.tokens, next(self._seeds)))
            self._run(flow)
            self._paged_in = (row.lora, row.cap)
        self._release(row)
        return time.perf_counter() - start

    def _use_file(self, row: Row) -> None:
        column = COLUMNS[row.column]
        source = (row.file, column.loader, column.compiled, row.cap)  # a model keeps its first load's address range
        if source == self._source:
            return
        if self._source is not None:
            self.server.client.free()
        self._source = self._paged_in = None
        start = time.perf_counter()
        file = self._files.model(row.file)
        print(f"{file}: {file.stat().st_size / 1e9:.1f} GB, ready in {time.perf_counter() - start:.1f} s", flush=True)
        self._file = self.server.add_model("diffusion_models", file)
        self._source = source

    def _meet_server(self) -> "Card":
        """Wait for the server, and read the card before any model is on it."""
        from .card import Card

        stats = self.server.client.get("/system_stats")
        self.report.machine = {
            "device": stats["devices"][0]["name"],
            "ComfyUI": stats["system"]["comfyui_version"],
            "torch": stats["system"]["pytorch_version"],
            "blocks": self._blocks,
            "repeats": self._repeats,
            "GGUF loader": "real" if gguf_loader_path() else "imitated",
        }
        return Card()

    def _set_cap(self, cap: float | None) -> None:
        if cap != self._cap and self._card is not None:
            self._cap = self._paged_in = self._warm = None
            self._card.cap(cap)
            self._cap = cap

    def _release(self, row: Row) -> None:
        flow, model = self._model(row)
        flow.add("release", "ReleaseMemory", model=model)
        self._run(flow)

    def _warm_up(self, row: Row) -> Result:
        """This prompt is the same in every column, so its latents can be compared."""
        result = self._prompt(row, self._job(row).tokens, WARM_UP_SEED)
        self._warm = row
        return result

    def _prompt(self, row: Row, tokens: int, seed: int, profiler: str | None = None) -> Result:
        flow, model = self._model(row)
        latent = add_sampling(flow, COLUMNS[row.column], model, self._job(row), tokens, seed, profiler)
        flow.sink(latent, save=seed == WARM_UP_SEED)
        return self._run(flow)

    def _model(self, row: Row) -> tuple[Workflow, Link]:
        flow, column = Workflow(), COLUMNS[row.column]
        weights = add_weights(flow, column, self._file, self._lora if row.lora else None)
        return flow, add_speed_up(flow, column, weights)

    def _run(self, flow: Workflow) -> Result:
        return self.server.client.run(flow, self._timeout)

    def _job(self, row: Row) -> Job:
        job = JOBS[row.job]
        return dataclasses.replace(job, size=self._size or job.size)

    def _new_length(self, row: Row) -> int:
        job = self._job(row)
        if COLUMNS[row.column].compiled:
            return job.tokens
        return next(self._lengths.setdefault(job, new_lengths(job.tokens)))

    def _error(self, row: Row, latent: Record) -> Record:
        import torch

        stock_row = dataclasses.replace(row, column="stock")
        if row == stock_row:
            self._stock_latents[row] = latent
        if row == stock_row or stock_row not in self._stock_latents:
            return {"sha256": latent["sha256"]}
        stock = self._stock_latents[stock_row]
        ours, theirs = (torch.load(each["path"]).double() for each in (latent, stock))
        error = float((ours - theirs).norm() / theirs.norm())
        return {"sha256": latent["sha256"], "identical": latent["sha256"] == stock["sha256"], "relative_error": error}


def _statuses(results: list[Result]) -> Record:
    """The first and the last prompt's status, and every fallback of any prompt."""
    statuses: list[Any] = [out["qwen_fast"][0] for r in results for out in r.outputs.values() if "qwen_fast" in out]
    if not statuses:
        return {}
    features = (item for status in statuses for item in status["features"].items())
    fallbacks = {name: feature["reason"] for name, feature in features if feature["state"] == "fallback"}
    return {"status": statuses[-1], "first_status": statuses[0], "fallbacks": fallbacks}


def _warnings(first: Result, timed: list[Result]) -> list[str]:
    warnings = []
    if not all(result.outputs["sink"]["latent"][0]["finite"] for result in (first, *timed)):
        warnings.append("a latent is not finite")
    if not all("loader" in result.cached for result in timed):
        warnings.append("ComfyUI dropped the model from its cache, so a timed prompt loaded it again")
    return warnings
