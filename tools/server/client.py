"""A blocking client for ComfyUI's API, which follows prompts over the websocket."""

import asyncio
import json
import threading
import time
import urllib.error
import urllib.request
import uuid
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import aiohttp

from ..host import ToolError

Json = dict[str, Any]
DEFAULT_TIMEOUT = 600.0


class ServerError(ToolError):
    """The server did not start, stopped, or took too long."""


class PromptError(ToolError):
    """The server rejected a prompt, or a node failed. The server itself goes on."""


@dataclass(frozen=True)
class Result:
    """A finished prompt: its `/history` entry and the websocket messages about it."""

    history: Json
    events: list[Json]

    @property
    def outputs(self) -> Json:
        return dict(self.history["outputs"])

    @property
    def messages(self) -> dict[str, Json]:
        return dict(self.history["status"]["messages"])

    @property
    def interrupted(self) -> bool:
        return "execution_interrupted" in self.messages

    @property
    def error(self) -> str | None:
        if failure := self.messages.get("execution_error"):
            return f"{failure['node_type']}: {failure['exception_type']}: {failure['exception_message'].strip()}"
        return "The prompt was interrupted." if self.interrupted else None

    @property
    def cached(self) -> list[str]:
        return list(self.messages["execution_cached"]["nodes"])

    @property
    def seconds(self) -> float:
        """By the server's clock, from the start of execution to success."""
        start, end = (self.messages[name]["timestamp"] for name in ("execution_start", "execution_success"))
        return float(end - start) / 1000

    def status(self, node: str) -> Json:
        """The status JSON of a Qwen Fast Sampler or Qwen Kernel Status node."""
        return dict(self.outputs[node]["qwen_fast"][0])


class Client:
    """`check_server` is called now and then while waiting, and raises if there is no point in waiting on."""

    def __init__(self, url: str, check_server: Callable[[], None] = lambda: None) -> None:
        self.url = url
        self._check_server = check_server
        self._id = uuid.uuid4().hex
        self._http = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        self._events: defaultdict[str | None, list[Json]] = defaultdict(list)
        self._changed = threading.Condition()
        self._listener = threading.Thread(target=lambda: asyncio.run(self._listen()), daemon=True)
        self._listener.start()
        self._wait_until(lambda: bool(self._events[None]), "its greeting", 60)

    def get(self, path: str) -> Any:
        return self._request(path, None)

    def post(self, path: str, body: Json) -> Any:
        return self._request(path, json.dumps(body).encode())

    def submit(self, workflow: Json) -> str:
        reply = self.post("/prompt", {"prompt": workflow, "client_id": self._id})
        return str(reply["prompt_id"])

    def wait(self, prompt_id: str, timeout: float = DEFAULT_TIMEOUT) -> Result:
        """Wait until the prompt has succeeded, failed or been interrupted."""
        events = self._events[prompt_id]
        self._wait_until(lambda: any(map(_is_last, events)), "a prompt", timeout)
        return Result(self.history(prompt_id), self._events.pop(prompt_id))

    def wait_for_event(self, prompt_id: str, kind: str, timeout: float = DEFAULT_TIMEOUT) -> None:
        """Wait for a message such as `progress`, or for the prompt's end if there is none."""
        events = self._events[prompt_id]
        self._wait_until(lambda: any(e["type"] == kind or _is_last(e) for e in events), f"{kind!r}", timeout)

    def run(self, workflow: Json, timeout: float = DEFAULT_TIMEOUT) -> Result:
        """Submit and wait. Anything but success raises."""
        result = self.wait(self.submit(workflow), timeout)
        if result.error is not None:
            raise PromptError(result.error)
        return result

    def history(self, prompt_id: str) -> Json:
        return dict(self.get(f"/history/{prompt_id}")[prompt_id])

    def interrupt(self) -> None:
        self.post("/interrupt", {})

    def free(self, cache: bool = True) -> None:
        """Unload the models. With `cache`, also drop every cached output, and return only when that is done."""
        self.post("/free", {"unload_models": True, "free_memory": cache})
        # The worker reads the request after a prompt at the latest, so a second prompt starts after the freeing.
        for _ in range(2 if cache else 0):
            self.run({"wait": {"class_type": "PreviewAny", "inputs": {"source": "freed"}}})

    def _request(self, path: str, body: bytes | None) -> Any:
        request = urllib.request.Request(self.url + path, body, {"Content-Type": "application/json"})
        try:
            with self._http.open(request, timeout=DEFAULT_TIMEOUT) as response:
                return json.loads(response.read() or "null")
        except urllib.error.HTTPError as refusal:
            raise PromptError(f"{path} answered {refusal.code}: {refusal.read().decode()}") from None
        except OSError as failure:
            self._check_server()
            raise ServerError(f"{self.url} does not answer: {failure}") from failure

    def _wait_until(self, condition: Callable[[], bool], what: str, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        with self._changed:
            while not self._changed.wait_for(condition, min(1.0, timeout)):
                self._check_server()
                if not self._listener.is_alive():
                    raise ServerError(f"{self.url} closed its websocket.")
                if time.monotonic() > deadline:
                    raise ServerError(f"Waited {timeout:g} s for {what} from {self.url}.")

    async def _listen(self) -> None:
        """Runs until the server closes the connection."""
        async with aiohttp.ClientSession() as http, http.ws_connect(f"{self.url}/ws?clientId={self._id}") as socket:
            async for message in socket:
                if message.type == aiohttp.WSMsgType.TEXT:
                    event = message.json() | {"arrived": time.perf_counter()}
                    with self._changed:
                        self._events[event["data"].get("prompt_id")].append(event)
                        self._changed.notify_all()


def _is_last(event: Json) -> bool:
    """This message follows the writing of the history entry; `execution_success` comes before it."""
    return bool(event["type"] == "executing" and event["data"]["node"] is None)
