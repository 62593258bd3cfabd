"""Profilers that are started and stopped around a node, inside the server."""

import cProfile
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

TOP = 40


class KernelProfiler:
    """Time by CUDA kernel, or by operator on a CPU, and how much of the wall time the device was busy."""

    def __init__(self, on_cuda: bool) -> None:
        self._device = "CUDA" if on_cuda else "CPU"
        self._profiler = torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, self._device)])
        self._profiler.start()
        self._start = time.perf_counter()

    def stop(self) -> dict[str, Any]:
        if self._device == "CUDA":
            torch.cuda.synchronize()
        wall = time.perf_counter() - self._start
        self._profiler.stop()
        # The raw events: `key_averages` would spend seconds building a tree of them.
        recorded: Any = self._profiler.profiler
        events = [event for event in recorded.kineto_results.events() if event.device_type().name == self._device]
        nanoseconds: Counter[str] = Counter()
        for event in events:
            nanoseconds[event.name()] += event.duration_ns()
        calls = Counter(event.name() for event in events)
        return {
            "wall_ms": wall * 1e3,
            "busy_ms": union_length((e.start_ns(), e.start_ns() + e.duration_ns()) for e in events) / 1e6,
            "launches": len(events),
            "top": [{"ms": ns / 1e6, "calls": calls[name], "name": name} for name, ns in nanoseconds.most_common(TOP)],
        }


class PythonProfiler:
    """The Python functions with the most cumulative time, and those with the most time of their own."""

    def __init__(self) -> None:
        self._profiler = cProfile.Profile()
        self._start = time.perf_counter()
        self._profiler.enable()

    def stop(self) -> dict[str, Any]:
        self._profiler.disable()
        wall = time.perf_counter() - self._start
        # Dozens of wrappers around the sampling loop would fill the list, each with nearly all of the time.
        entries = [e for e in self._profiler.getstats() if e.totaltime - e.inlinetime < 0.95 * wall]

        def top(field: str) -> list[dict[str, Any]]:
            ranked = sorted(entries, key=lambda entry: -getattr(entry, field))[:TOP]
            return [{"ms": getattr(e, field) * 1e3, "calls": e.callcount, "name": _label(e.code)} for e in ranked]

        return {"wall_ms": wall * 1e3, "cumulative": top("totaltime"), "own": top("inlinetime")}


def union_length(spans: Iterable[tuple[int, int]]) -> int:
    """The length of the union of these intervals."""
    total = reached = 0
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


def _label(code: Any) -> str:
    if isinstance(code, str):
        return code
    return f"{'/'.join(Path(code.co_filename).parts[-2:])}:{code.co_firstlineno} {code.co_name}"
