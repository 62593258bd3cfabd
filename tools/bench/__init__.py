"""Times whole prompts in a real ComfyUI server. From Python:

with Bench(json=Path("bench.json")) as bench:
    for column in ("stock", "fast"):
        bench.measure(Row("lightning", column, file="fp8", lora=True, cap=24))
    bench.profile(Row("lightning", "fast", file="fp8", lora=True, cap=24))
"""

from .plan import COLUMNS, JOBS, Column, Job, Row
from .runner import Bench

__all__ = ["COLUMNS", "JOBS", "Bench", "Column", "Job", "Row"]
