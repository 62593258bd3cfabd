"""The service's HTTP side: it reads requests, and turns each outcome into an answer."""

import asyncio
import base64
import json
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from ray import serve
from ray.exceptions import RayActorError
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from ...api_workflows.client import Json, PromptError, WorkflowError
from ..worker import Job
from .replica import Replica


class Limits(NamedTuple):
    request_mb: int
    queue: int  # requests that are being read, wait or run
    seconds: int


class Gateway:
    def __init__(self, replicas: DeploymentHandle[Replica], limits: Limits) -> None:
        self._replicas, self._limits = replicas, limits
        self._places = asyncio.Semaphore(limits.queue)  # a burst can overrun Ray's own `max_queued_requests`
        self._stopping = False
        self._routes: dict[str, Callable[[Request], Awaitable[Json]]] = {
            "POST /run": self._run,
            "GET /health": self._health,
            "GET /qwen_fast/status": self._status,
        }

    async def __call__(self, request: Request) -> Response:
        try:
            if (handler := self._routes.get(f"{request.method} {request.url.path}")) is None:
                raise HTTPException(404, f"This service has only {', '.join(self._routes)}.")
            answer = await asyncio.wait_for(handler(request), self._limits.seconds)
        except asyncio.TimeoutError:
            return JSONResponse({"error": f"The request was cancelled after {self._limits.seconds} s."}, 504)
        except HTTPException as error:
            return JSONResponse({"error": error.detail}, error.status_code)
        except PromptError as error:
            return JSONResponse({"error": str(error)}, 400 if isinstance(error, WorkflowError) else 422)
        text = json.dumps(answer, default=lambda picture: base64.b64encode(picture).decode())
        return Response(text, media_type="application/json")

    async def drain(self) -> None:
        """Ray would stop the replicas together with the gateway, and leave the waiting requests to time out."""
        self._stopping = True
        for _ in range(self._limits.queue):
            await self._places.acquire()

    async def _run(self, request: Request) -> Json:
        if self._stopping:
            raise HTTPException(503, "The service is stopping.")
        if self._places.locked():
            raise HTTPException(503, f"The queue is full, with {self._limits.queue} requests. Try again later.")
        async with self._places:
            return await self._on_a_replica(Job.parse(await self._body(request)))

    async def _body(self, request: Request) -> bytes:
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            # Any web page can make a browser post the plainer types to loopback.
            raise HTTPException(415, "The request needs the header Content-Type: application/json.")
        body = bytearray()
        async for part in request.stream():
            body += part
            if len(body) > self._limits.request_mb * 10**6:
                raise HTTPException(413, f"The request is over the limit of {self._limits.request_mb} MB.")
        return bytes(body)

    async def _on_a_replica(self, job: Job) -> Json:
        response = self._replicas.options(method_name="run", multiplexed_model_id=job.model).remote(job)
        try:
            outcome: Json | PromptError = await response
        except RayActorError:
            raise HTTPException(503, "The replica died, and is being replaced. Send the request again.") from None
        except asyncio.CancelledError:
            response.cancel()
            raise
        if isinstance(outcome, PromptError):
            raise outcome
        return outcome

    async def _health(self, _: Request) -> Json:
        """Ray's own /-/healthz speaks only for its proxy, which is up long before a replica is warm."""
        application = (await asyncio.to_thread(serve.status)).applications[serve.get_replica_context().app_name]
        if not (warm := application.deployments[Replica.__name__].replica_states.get("RUNNING", 0)):
            raise HTTPException(503, "No replica is warm.")
        return {"warm_replicas": warm}

    async def _status(self, _: Request) -> Json:
        """A full replica answers when its prompt ends. One that has just died is left out."""
        try:
            answers = await self._replicas.broadcast("status").results_async(return_exceptions=True)
        except DeploymentUnavailableError:
            answers = []
        return {"replicas": [status for status in answers if isinstance(status, dict)]}
