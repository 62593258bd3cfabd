"""Sends each job's prompts to a server of each contender's own.

In a shared one, a later contender would find the earlier ones' cuDNN plans, cached nodes and loaded weights.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from ...api_workflows.client import ClientError, Json, PromptError, Result
from ..host import GIB, ToolError
from ..server import Server
from . import files, pictures, prompts, service
from .contenders import STOCK, for_contender
from .report import Report, statuses_of
from .servers import Servers, cap_vram, link_files

if TYPE_CHECKING:
    from .card import Card

PROFILERS = ("python", "kernels")  # Python's goes first, while CUDA's does not yet slow the launches


@dataclass(frozen=True)
class Job:
    """A workflow with `vram` GiB free, or on the whole card. The ranges are its prompts' numbers."""

    name: str
    workflow: Json
    vram: int | None
    timed: range
    profiled: range
    queued: range = range(0)
    sides: Mapping[int, int] = field(default_factory=dict)  # of those prompts that have a size of their own

    def prompt(self, contender: str, number: int) -> Json:
        flow = prompts.numbered(for_contender(self.workflow, contender), number)
        return prompts.resized(flow, self.sides[number]) if number in self.sides else flow

    def restarted(self, count: int) -> "Job":
        """Only its first prompt, for another server."""
        return Job(f"{self.name}, restart {count}", self.workflow, self.vram, self.timed[:1], profiled=range(0))


class Runner:
    """`links` gives the seeded file for each name, and `timeout` is for one prompt."""

    def __init__(self, servers: Servers, report: Report, links: Mapping[files.Wanted, Path], timeout: float) -> None:
        self._servers, self._report, self._links, self._timeout = servers, report, links, timeout
        self._stock_pixels: dict[int, pictures.Pixels | None] = {}

    def warm_up(self, contenders: Sequence[str], jobs: Sequence[Job]) -> None:
        """On each job's last prompt, so that its first is as new to the folder as a user's would be."""
        with self._servers.new() as server:
            for job in jobs:
                link_files(server, job.workflow, self._links)
            flows = [job.prompt(contender, job.timed[-1]) for job in jobs for contender in contenders]
            service.warm_up(self._servers.stop_for_reuse(server), flows)

    def run(self, contender: str, jobs: Sequence[Job], profile: bool) -> None:
        waiting = list(jobs)
        while waiting:
            with self._servers.new() as server, ExitStack() as ballast:
                self._report.begin_server(server)
                card = self._card(ballast) if any(job.vram or job.sides for job in waiting) else None
                last, usable = None, True
                while waiting and usable:
                    job = waiting.pop(0)
                    usable = self._attempt(server, card, job, last, contender, profile)
                    last = job

    def _attempt(
        self, server: Server, card: "Card | None", job: Job, last: Job | None, contender: str, profile: bool
    ) -> bool:
        """Whether the server can take another job. CUDA's profiler stays attached, and its errors last too."""
        record = self._report.begin(job.name, job.vram, contender, new_server=last is None)
        try:
            self._prepare(server, card, job, last)
            record["free_gib"] = round(server.client.get("/system_stats")["devices"][0]["vram_free"] / GIB, 2)
            self._time(server, card, job, contender, record)
            peaks = server.client.post("/helpers/peak_ram", {})
            record["peak_ram_gib"] = {kind: round(size / GIB, 2) for kind, size in peaks.items()}
            if job.queued:
                self._throughput(server, job, contender, record)
            if profile:
                self._profile(server, job, contender, record)
        except Exception as error:
            record["failed"] = str(error) if isinstance(error, ToolError | ClientError) else repr(error)
            print(f"{self._report.title(record)} failed: {record['failed']}", flush=True)
            return not (profile or job.queued) and isinstance(error, PromptError) and "CUDA" not in str(error)
        finally:
            self._compare_pictures(server, contender, record["prompts"])
            self._report.save(server)
        return not (profile or job.queued)

    def _card(self, ballast: ExitStack) -> "Card":
        from .card import Card

        card = Card()
        ballast.callback(card.cap, None)
        return card

    def _prepare(self, server: Server, card: "Card | None", job: Job, last: Job | None) -> None:
        """A model's address range is fixed when it is loaded, and another job's models would take up memory."""
        wanted = files.wanted(job.workflow)
        if last is not None and (last.vram, set(files.wanted(last.workflow))) != (job.vram, set(wanted)):
            server.client.free()
        link_files(server, job.workflow, self._links)
        if card is not None and job.vram != (last.vram if last else None):
            cap_vram(server, card, job.vram)
        server.client.post("/helpers/stopwatch", {})
        server.client.post("/helpers/peak_ram", {})

    def _time(self, server: Server, card: "Card | None", job: Job, contender: str, record: Json) -> None:
        cache = self._servers.cache
        kernels = cache.kernels() if cache else 0
        for number in job.timed:
            flow = job.prompt(contender, number)
            with ExitStack() as watching:
                readings = watching.enter_context(card.watch()) if card and job.sides else []
                result = server.client.run(flow, self._timeout)
            record["compiled"] = cache.kernels() - kernels if cache else None
            record["classes"] = {key: node["class_type"] for key, node in flow.items()}
            nodes: dict[str, float] = {}
            for node, start, end in _spans(result):
                nodes[node] = nodes.get(node, 0) + end["clock"] - start["clock"]
            prompt = {"number": number, "seconds": result.seconds, "nodes": nodes, "statuses": statuses_of(result)}
            record["prompts"].append(prompt | {"saved": pictures.saved_files(result.outputs)})
            if number in job.sides:
                record["prompts"][-1] |= {"side": job.sides[number], "peak_vram_gib": max(readings, default=0)}
            print(f"{self._report.title(record)}, prompt {len(record['prompts'])}: {result.seconds:.2f} s", flush=True)

    def _compare_pictures(self, server: Server, contender: str, timed: Sequence[Json]) -> None:
        """After the job and all at once, so that they neither hold up nor disturb its prompts."""

        def compare(prompt: Json) -> None:
            pixels = pictures.read_pixels([server.base / file for file in prompt["saved"]])
            prompt |= pictures.compare(pixels, self._stock_pixels.get(prompt["number"]))
            if contender == STOCK:
                self._stock_pixels[prompt["number"]] = pixels

        with ThreadPoolExecutor() as pool:
            list(pool.map(compare, timed))

    def _throughput(self, server: Server, job: Job, contender: str, record: Json) -> None:
        """The service warms up on the prompts that the server has had, and is then sent the same ones as that."""
        earlier, queued = ([job.prompt(contender, n) for n in numbers] for numbers in (job.timed, job.queued))
        record["per_minute"] = {"direct": service.rate_of_server(server.client, queued, self._timeout)}
        if contender != STOCK:
            setup = self._servers.stop_for_reuse(server)
            record["per_minute"]["serve"] = service.rate_of_service(setup, earlier, queued)

    def _profile(self, server: Server, job: Job, contender: str, record: Json) -> None:
        self._report.save(server)
        for profiler, number in zip(PROFILERS, job.profiled, strict=True):
            server.client.post("/helpers/stopwatch", {"profiler": profiler})
            result = server.client.run(job.prompt(contender, number), self._timeout)
            for node, _, end in _spans(result):
                record["profile"].setdefault(node, {})[profiler] = end["profile"]


def _spans(result: Result) -> Iterator[tuple[str, Json, Json]]:
    """Each node with the stopwatch's messages at its start and end. A node with lazy inputs starts more than once."""
    stamped = (event["data"] for event in result.events if "clock" in event["data"])
    return ((start["display_node"], start, end) for start, end in itertools.pairwise(stamped) if start.get("node"))
