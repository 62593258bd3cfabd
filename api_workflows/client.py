"""Submits a workflow to ComfyUI, follows its progress, saves its images and prints the Qwen Fast status.

    python client.py qwen_fast_lightning_4_steps.json --prompt "A red fox in snow"

It needs only aiohttp, which ComfyUI's Python has.
"""

import argparse
import asyncio
import json
import sys
import uuid
from pathlib import Path
from typing import Any

import aiohttp

Json = dict[str, Any]


def read_workflow(file: Path) -> Json:
    try:
        workflow = json.loads(file.read_bytes())  # from bytes it also reads a BOM and UTF-16, as PowerShell writes
    except ValueError as error:
        raise SystemExit(f"{file} is not JSON: {error}") from None
    nodes = workflow.values() if isinstance(workflow, dict) else ()
    if not nodes or not all(isinstance(node, dict) and isinstance(node.get("inputs"), dict) for node in nodes):
        raise SystemExit(f"{file} is not a workflow in API format. In ComfyUI's editor, save it with Export (API).")
    return dict(workflow)


def set_seed(workflow: Json, seed: int) -> None:
    """KSampler calls it `seed`. KSamplerAdvanced, SamplerCustom and RandomNoise call it `noise_seed`."""
    every = [node["inputs"] for node in workflow.values()]
    places = [(inputs, "noise_seed") for inputs in every if "noise_seed" in inputs]
    places += [(inputs, "seed") for inputs in every if "seed" in inputs and "latent_image" in inputs]
    if not places:
        raise SystemExit("--seed needs a sampler with a seed or a noise_seed, and the workflow has none.")
    for inputs, name in places:
        inputs[name] = seed


def set_prompt(workflow: Json, text: str) -> None:
    titled = [node["inputs"] for node in workflow.values() if node.get("_meta", {}).get("title") == "Prompt"]
    places = [(inputs, name) for inputs in titled for name in ("text", "prompt", "value") if name in inputs]
    if not places:
        raise SystemExit('--prompt needs a text node with the title "Prompt", and the workflow has none.')
    inputs, name = places[0]
    inputs[name] = text


async def get(http: aiohttp.ClientSession, url: str) -> Json:
    return dict(await (await http.get(url, raise_for_status=True)).json())


async def is_known(http: aiohttp.ClientSession, server: str, prompt_id: str) -> bool:
    """A prompt moves from the queue to the history, so asking in that order cannot miss it."""
    queue = await get(http, f"{server}/queue")
    queued = any(entry[1] == prompt_id for entry in queue["queue_running"] + queue["queue_pending"])
    return queued or prompt_id in await get(http, f"{server}/history/{prompt_id}")


async def run(http: aiohttp.ClientSession, server: str, workflow: Json) -> Json:
    """Returns the outputs by node id."""
    client_id = uuid.uuid4().hex
    async with http.ws_connect(f"{server}/ws", params={"clientId": client_id}) as socket:
        reply = await http.post(f"{server}/prompt", json={"prompt": workflow, "client_id": client_id})
        if not reply.ok or (await reply.json())["node_errors"]:  # ComfyUI queues whichever outputs are valid
            raise SystemExit(f"ComfyUI refused the workflow, or part of it: {await reply.text()}")
        prompt_id = (await reply.json())["prompt_id"]
        print(f"queued {prompt_id}", flush=True)
        async for message in socket:
            event = message.json() if message.type == aiohttp.WSMsgType.TEXT else {}
            kind, data = event.get("type"), event.get("data")
            if kind == "status" and not await is_known(http, server, prompt_id):  # sent when the queue changes
                raise SystemExit("The prompt was removed from ComfyUI's queue.")
            if not isinstance(data, dict) or data.get("prompt_id") != prompt_id:
                continue
            if kind == "progress":
                print(f"step {data['value']} of {data['max']}")
            elif kind in ("execution_error", "execution_interrupted"):
                raise SystemExit(f"{data['node_type']}: {data.get('exception_message', 'cancelled')}")
            elif kind == "executing" and data["node"] is None:  # sent once the history is written
                history = await get(http, f"{server}/history/{prompt_id}")
                if prompt_id not in history:
                    raise SystemExit("The prompt was removed from ComfyUI's history.")
                return dict(history[prompt_id]["outputs"])
    raise SystemExit("ComfyUI closed the connection.")


async def main(options: argparse.Namespace) -> None:
    workflow = read_workflow(options.workflow)
    if options.seed is not None:
        set_seed(workflow, options.seed)
    if options.prompt is not None:
        set_prompt(workflow, options.prompt)
    server = (options.server if "://" in options.server else f"http://{options.server}").rstrip("/")
    async with aiohttp.ClientSession() as http:
        for output in (await run(http, server, workflow)).values():
            for image in output.get("images", ()):
                file = options.output / Path(image["filename"]).name
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(await (await http.get(f"{server}/view", params=image, raise_for_status=True)).read())
                print(f"saved {file}")
            for text in output.get("text", ()):  # the same as data: output["qwen_fast"][0]
                print(text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Run a workflow in API format on a ComfyUI server.")
    parser.add_argument("workflow", type=Path)
    parser.add_argument("--server", default="http://127.0.0.1:8188")
    parser.add_argument("--prompt", help='replaces the text of the node titled "Prompt"')
    parser.add_argument("--seed", type=int, help="replaces the seed of every sampler")
    parser.add_argument("--output", type=Path, default=Path("output"), metavar="DIR")
    try:
        asyncio.run(main(parser.parse_args()))
    except aiohttp.InvalidURL as error:
        raise SystemExit(f"--server is not a valid address: {error}") from None
    except (aiohttp.ClientError, OSError) as error:
        raise SystemExit(str(error) or type(error).__name__) from None
    except KeyboardInterrupt:
        print("Stopped. A prompt that was queued stays on the server.", file=sys.stderr)
        raise SystemExit(130) from None
