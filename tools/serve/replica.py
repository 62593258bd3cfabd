"""A worker as a Ray Serve replica. It lives as long as its ComfyUI does."""

import asyncio
import logging
import os
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from ray import serve

from ...api_workflows.client import Json, PromptError, ServerError
from .. import warm_up
from ..worker import Job, Setup, Worker

LOG = logging.getLogger("ray.serve")


class Replica:
    async def __init__(self, setup: Setup, jobs: Mapping[str, Job], threads: str | None) -> None:  # type: ignore[misc]
        """Ray sends it nothing until this returns. `threads` is the user's OMP_NUM_THREADS, where Ray would set 1."""
        environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
        self._name = serve.get_replica_context().replica_id.unique_id
        self._in_turn = ThreadPoolExecutor(1)
        self._worker = Worker(setup, environment | ({"OMP_NUM_THREADS": threads} if threads else {}), echo=True)
        warm_up.run_each(self._worker, jobs)
        await self._announce(list(jobs.values())[-1])

    async def run(self, job: Job) -> Json | PromptError:
        """The error is returned, since Ray would log one that is raised as the replica's own."""
        abandoned = threading.Event()
        try:
            outputs = await asyncio.get_running_loop().run_in_executor(self._in_turn, self._run, job, abandoned)
        except PromptError as error:
            return error
        finally:
            abandoned.set()  # Ray cancels this task when the caller leaves or the time is up
        await self._announce(job)
        return {"replica": self._name, "outputs": outputs}

    async def status(self) -> Json:
        return {"replica": self._name} | await asyncio.to_thread(self._worker.status)

    async def check_health(self) -> None:
        self._worker.process.check()

    def __del__(self) -> None:
        if hasattr(self, "_worker"):
            self._worker.close()

    def _run(self, job: Job, abandoned: threading.Event) -> Json:
        """A replica without its ComfyUI ends at once, or it would fail the whole queue before its health checks."""
        try:
            return self._worker.run(job, abandoned)
        except ServerError as error:
            LOG.error("%s", error)
            self._worker.close()
            os._exit(1)

    async def _announce(self, job: Job) -> None:
        if job.model:
            await self._loaded(job.model)

    @serve.multiplexed(max_num_models_per_replica=1)  # type: ignore[untyped-decorator]
    async def _loaded(self, model: str) -> None:
        """ComfyUI has done the loading. The call tells Ray's router which model is here."""
