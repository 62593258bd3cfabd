"""What this process has done since it started, and the VRAM that it holds now, for `GET /qwen_fast/status`."""

import threading
from collections import Counter
from typing import Any, Protocol
from weakref import WeakKeyDictionary


class Memory(Protocol):
    @property
    def size(self) -> int: ...


_lock = threading.Lock()  # the server's thread reads while a prompt's thread counts
_runs: Counter[str] = Counter()
_fallbacks: Counter[str] = Counter()
_graphs = Counter(captures=0, replays=0)
_memory: WeakKeyDictionary[Memory, str] = WeakKeyDictionary()  # with its device's type


def count_run(status: dict[str, Any]) -> None:
    with _lock:
        _runs[status["verdict"]] += 1
        _fallbacks.update(name for name, feature in status["features"].items() if feature["state"] == "fallback")
        _graphs.update(status["graphs"])


def count_fallback(feature: str) -> None:
    """For work that is no part of a sampling run."""
    with _lock:
        _fallbacks[feature] += 1


def watch(memory: Memory, device_type: str) -> None:
    with _lock:
        _memory[memory] = device_type


def bytes_held(device_type: str) -> int:
    with _lock:
        return sum(memory.size for memory, place in _memory.items() if place == device_type)


def read() -> dict[str, Any]:
    held = bytes_held("cuda")
    with _lock:
        return {"runs": dict(_runs), "fallbacks": dict(_fallbacks), **_graphs, "vram_bytes": held}
