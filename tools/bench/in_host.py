"""Runs the benchmark of the kernels or of the VAE in a process of its own, inside ComfyUI and with its settings."""

import importlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ...api_workflows.client import Json
from ..checkout import python_command
from ..host import LAUNCH_ENVIRONMENT, ToolError, start_host


def measure_in_host(module: str, flags: Sequence[str] = ()) -> list[Json]:
    """`module` lies beside this one, and has a `report`."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "records.json"
        command = python_command(__name__, module, str(result), *flags)
        code = subprocess.run(command, env=LAUNCH_ENVIRONMENT, check=False).returncode
        if not result.exists():
            raise ToolError(f"The benchmark ended with status {code}.")
        return list(json.loads(result.read_text(encoding="utf-8")))


if __name__ == "__main__":
    start_host(sys.argv[3:])
    records = importlib.import_module(f"qwen_fast.tools.bench.{sys.argv[1]}").report()
    Path(sys.argv[2]).write_text(json.dumps(records, default=str), encoding="utf-8")
