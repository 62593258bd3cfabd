"""Submits a workflow to ComfyUI, follows its progress, saves its images and prints the Qwen Fast status.

    python client.py qwen_fast_lightning_4_steps.json --prompt "A red fox in snow"

It needs only aiohttp, which ComfyUI's Python has.
"""

import argparse
import asyncio
import json
import uuid
from pathlib import Path
from typing import Any

import aiohttp


async def run(http: aiohttp.ClientSession, workflow: dict[str, Any]) -> dict[str, Any]:
    """Returns the outputs by node id."""
    client_id = uuid.uuid4().hex
    async with http.ws_connect("/ws", params={"clientId": client_id}) as socket:
        reply = await http.post("/prompt", json={"prompt": workflow, "client_id": client_id})
        if not reply.ok or (await reply.json())["node_errors"]:  # ComfyUI queues whichever outputs are valid
            raise SystemExit(f"ComfyUI refused the workflow, or part of it: {await reply.text()}")
        prompt_id = (await reply.json())["prompt_id"]
        async for message in socket:
            event = message.json() if message.type == aiohttp.WSMsgType.TEXT else {"data": {}}
            data = event["data"]
            if data.get("prompt_id") != prompt_id:
                continue
            if event["type"] == "progress":
                print(f"step {data['value']} of {data['max']}")
            elif event["type"] in ("execution_error", "execution_interrupted"):
                raise SystemExit(f"{data['node_type']}: {data.get('exception_message', 'cancelled')}")
            elif event["type"] == "executing" and data["node"] is None:  # sent once the history is written
                history = await (await http.get(f"/history/{prompt_id}")).json()
                return dict(history[prompt_id]["outputs"])
    raise SystemExit("ComfyUI closed the connection.")


async def main(options: argparse.Namespace) -> None:
    workflow = json.loads(options.workflow.read_text(encoding="utf-8"))
    sampler = next(node["inputs"] for node in workflow.values() if "sampler_name" in node["inputs"])
    if options.seed is not None:
        sampler["seed"] = options.seed
    if options.prompt is not None:
        inputs = next(node["inputs"] for node in workflow.values() if node.get("_meta", {}).get("title") == "Prompt")
        inputs["text" if "text" in inputs else "prompt"] = options.prompt
    async with aiohttp.ClientSession(options.server) as http:
        for output in (await run(http, workflow)).values():
            for image in output.get("images", ()):
                file = options.output / Path(image["filename"]).name
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(await (await http.get("/view", params=image, raise_for_status=True)).read())
                print(f"saved {file}")
            for text in output.get("text", ()):  # the same as data: output["qwen_fast"][0]
                print(text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Run a workflow in API format on a ComfyUI server.")
    parser.add_argument("workflow", type=Path)
    parser.add_argument("--server", default="http://127.0.0.1:8188")
    parser.add_argument("--prompt", help='replaces the text of the node titled "Prompt"')
    parser.add_argument("--seed", type=int)
    parser.add_argument("--output", type=Path, default=Path("output"), metavar="DIR")
    try:
        asyncio.run(main(parser.parse_args()))
    except (aiohttp.ClientError, OSError) as error:
        raise SystemExit(str(error)) from None
