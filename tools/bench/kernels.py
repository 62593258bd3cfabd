"""Runs the kernel benchmark in a process of its own, inside ComfyUI, whose settings choose the eager kernels."""

import importlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ..checkout import python_command
from ..host import LAUNCH_ENVIRONMENT, start_host
from .report import Record


def measure_kernels(flags: Sequence[str] = ()) -> list[Record]:
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "kernels.json"
        command = python_command("qwen_fast.tools.bench.kernels", str(result), *flags)
        code = subprocess.run(command, env=LAUNCH_ENVIRONMENT, check=False).returncode
        if not result.exists():
            return [{"failed": f"The kernel benchmark ended with status {code}."}]
        return list(json.loads(result.read_text(encoding="utf-8")))


if __name__ == "__main__":
    start_host(sys.argv[2:])
    records = importlib.import_module("qwen_fast.tools.bench.kernel_cases").report()
    Path(sys.argv[1]).write_text(json.dumps(records, default=str), encoding="utf-8")
