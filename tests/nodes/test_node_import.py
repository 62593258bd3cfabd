"""What the pack costs a ComfyUI that is starting up."""

import json
import subprocess
import sys
from pathlib import Path

import nodes

import qwen_fast

# The host's modules come first, as in a server. CPU time does not count what else the machine is doing.
SCRIPT = """
import asyncio, gc, importlib.util, json, sys, time
from comfy.cli_args import args
args.cpu = True
import aiohttp.web, nodes, torch

gc.disable()
cuda_calls = []  # on a card, the host has started CUDA already
torch.cuda._lazy_init = lambda: cuda_calls.append(True)
before, start = set(sys.modules), time.thread_time()
spec = importlib.util.spec_from_file_location("pack", sys.argv[1])
pack = sys.modules["pack"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(pack)
listed = [node.GET_SCHEMA().node_id for node in asyncio.run(pack.comfy_entrypoint().get_node_list())]
seconds = time.thread_time() - start
modules = sorted(set(sys.modules) - before)
print(json.dumps({"listed": listed, "seconds": seconds, "modules": modules, "cuda": cuda_calls}))
"""


def test_listing_the_nodes_is_quick_and_imports_no_internals():
    command = [sys.executable, "-c", SCRIPT, qwen_fast.__file__]
    output = subprocess.run(command, cwd=Path(nodes.__file__).parent, capture_output=True, text=True, check=True)
    result = json.loads(output.stdout.splitlines()[-1])
    assert "QwenFastSampler" in result["listed"]
    assert result["seconds"] < 0.1
    assert not result["cuda"]
    internals = [name for name in result["modules"] if name.startswith(("triton", "pack.kernels", "pack.model_patch."))]
    assert internals == ["pack.model_patch.settings"]
