"""Runs `warm-up` and `serve` as a user does, and counts pictures a minute with the queue kept full."""

import base64
import json
import shlex
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from ...api_workflows.client import Client, Json
from ..checkout import python_command
from ..host import LAUNCH_ENVIRONMENT, ToolError
from ..ports import LOOPBACK, free_port
from ..worker import Setup
from . import prompts

CALLERS = 4


def warm_up(setup: Setup, flows: Sequence[Json]) -> None:
    if subprocess.run(_command("warm-up", setup, flows), env=LAUNCH_ENVIRONMENT, check=False).returncode:
        raise ToolError("warm-up failed.")


def rate_of_server(client: Client, flows: Sequence[Json], timeout: float) -> float:
    start, pictures = time.perf_counter(), 0
    for prompt_id in [client.submit(flow) for flow in flows]:
        result = client.wait(prompt_id, timeout)
        if result.error is not None:
            raise ToolError(result.error)
        pictures += len([client.download(image) for image in _images(result.outputs)])
    return 60 * pictures / (time.perf_counter() - start)


def rate_of_service(setup: Setup, warming: Sequence[Json], flows: Sequence[Json]) -> float:
    port, direct = free_port(), urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def call(body: bytes) -> int:
        request = urllib.request.Request(f"http://{LOOPBACK}:{port}/run", body, {"Content-Type": "application/json"})
        with direct.open(request) as answer:
            return len([base64.b64decode(image["data"]) for image in _images(json.load(answer)["outputs"])])

    bodies = [_body(flow, _inputs(setup)) for flow in flows]
    with _service(setup, warming, port), ThreadPoolExecutor(CALLERS) as callers:
        start = time.perf_counter()
        return 60 * sum(callers.map(call, bodies)) / (time.perf_counter() - start)


@contextmanager
def _service(setup: Setup, warming: Sequence[Json], port: int) -> Iterator[None]:
    command = [*_command("serve", setup, warming), "--replicas", "1", "--port", str(port)]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, env=LAUNCH_ENVIRONMENT, stdout=log, stderr=log) as process,
    ):
        try:
            while "Serving on" not in (printed := Path(log.name).read_text(errors="replace")):
                if process.poll() is not None:
                    raise ToolError(f"serve did not start:\n{printed[-3000:]}")
                time.sleep(0.2)
            yield
        finally:
            process.terminate()


def _command(name: str, setup: Setup, flows: Sequence[Json]) -> list[str]:
    """The workflows' files lie beside their pictures."""
    files = [_inputs(setup) / f"workflow_{index}.json" for index in range(len(flows))]
    for file, flow in zip(files, flows, strict=True):
        file.write_text(json.dumps(flow), encoding="utf-8")
    options = ["--comfyui", str(setup.comfyui), f"--flags={shlex.join(setup.flags)}"]
    options += ["--cache", str(setup.cache.folder)] if setup.cache else []
    return python_command("qwen_fast.tools.cli", name, *map(str, files), *options)


def _inputs(setup: Setup) -> Path:
    return Path(setup.flags[setup.flags.index("--input-directory") + 1])


def _body(flow: Json, inputs: Path) -> bytes:
    names = prompts.pictures(flow).values()
    images = {name: base64.b64encode((inputs / name).read_bytes()).decode() for name in names}
    return json.dumps({"prompt": flow, "images": images}).encode()


def _images(outputs: Json) -> list[Json]:
    return [image for output in outputs.values() for image in output.get("images", ())]
