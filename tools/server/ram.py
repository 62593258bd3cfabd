"""Measures this server's resident RAM, and the part of it that is pinned for copies to the card."""

import threading
import time

import comfy.model_management
import psutil
import torch

SAMPLE_SECONDS = 0.1


def pinned_bytes() -> int:
    """What ComfyUI has registered, which includes comfy-aimdo's host buffers, and what PyTorch has allocated."""
    allocated = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
    return int(comfy.model_management.TOTAL_PINNED_MEMORY + allocated)


class PeakRam:
    """Samples for as long as the server lives."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._samples: list[tuple[int, int]] = []
        threading.Thread(target=self._watch, daemon=True).start()

    def take(self) -> dict[str, int]:
        """The peaks in bytes since the last call."""
        samples, self._samples = self._samples, []
        resident, pinned = zip(self._sample(), *samples, strict=True)
        return {"resident": max(resident), "pinned": max(pinned)}

    def _watch(self) -> None:
        while True:
            self._samples.append(self._sample())
            time.sleep(SAMPLE_SECONDS)

    def _sample(self) -> tuple[int, int]:
        return self._process.memory_info().rss, pinned_bytes()
