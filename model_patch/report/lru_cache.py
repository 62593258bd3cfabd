"""A table that cannot grow for ever."""

from threading import Lock
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")
KEPT = 10_000  # as many as ComfyUI's history has prompts


class LruCache(Generic[Key, Value]):
    """Drops what was least recently used. The server's threads read it while a prompt writes."""

    def __init__(self) -> None:
        self._values: dict[Key, Value] = {}
        self._lock = Lock()

    def get(self, key: Key) -> Value | None:
        with self._lock:
            if key in self._values:
                self._values[key] = self._values.pop(key)
            return self._values.get(key)

    def put(self, key: Key, value: Value) -> None:
        with self._lock:
            self._values.pop(key, None)
            self._values[key] = value
            if len(self._values) > KEPT:
                del self._values[next(iter(self._values))]
