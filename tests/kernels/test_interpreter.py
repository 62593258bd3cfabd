import os
import subprocess
import sys
from pathlib import Path

import pytest
from kernel_cases import INTERPRETED, ON_GPU


@pytest.mark.skipif(INTERPRETED or ON_GPU, reason="the kernel tests already run in this process")
def test_kernels_pass_in_the_interpreter():
    """Triton picks its interpreter when it is imported, so this takes a process of its own."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(Path(__file__).parent)]
    result = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:]
    assert int(result.stdout.split(" passed")[0].split()[-1]) > 40
