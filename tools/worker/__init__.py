"""The user's own ComfyUI, run for one job at a time. `warm-up` has one, and `serve` one for each replica."""

from .job import Job
from .setup import Cache, Setup
from .worker import Worker

__all__ = ["Cache", "Job", "Setup", "Worker"]
