"""The user's own ComfyUI, run for one job at a time. `warm-up` has one, and `serve` one for each replica."""

from .job import Job
from .setup import Setup
from .worker import Worker

__all__ = ["Job", "Setup", "Worker"]
