"""Times or profiles each node inside the server, and adds the result to ComfyUI's own messages.

A message reaches a client only when the event loop gets its turn, which may be well after the node has started.
"""

import time
from typing import Any

import comfy.model_management

from .profiling import KernelProfiler, PythonProfiler

BOUNDARIES = ("executing", "execution_success", "execution_error", "execution_interrupted")


class Stopwatch:
    """Takes the place of the server's `send_sync`, which the thread that runs the nodes calls before each of them.

    A message that ends a node gets `clock`, and while `profiler` is "kernels" or "python", that node's `profile`.
    """

    def __init__(self, server: Any) -> None:
        self.profiler: str | None = None
        self._running: KernelProfiler | PythonProfiler | None = None
        self._send, server.send_sync = server.send_sync, self

    def __call__(self, event: Any, data: Any, *args: Any, **kwargs: Any) -> None:
        if event in BOUNDARIES:
            data = data | {"clock": time.perf_counter()}
            running, self._running = self._running, None
            if running is not None:
                data["profile"] = running.stop()
        self._send(event, data, *args, **kwargs)
        if self.profiler and event == "executing" and data["node"] is not None:
            on_cuda = comfy.model_management.get_torch_device().type == "cuda"
            self._running = KernelProfiler(on_cuda) if self.profiler == "kernels" else PythonProfiler()
