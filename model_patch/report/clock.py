"""How far a run got, and how long that took."""

import itertools
import statistics
from time import perf_counter


class Clock:
    def __init__(self) -> None:
        self._marks: list[float] = []  # the model's first call, and then the end of each step

    def start(self) -> None:
        """Only the first call counts."""
        if not self._marks:
            self._marks.append(perf_counter())

    def step(self) -> None:
        self.start()
        self._marks.append(perf_counter())

    def read(self, planned: int, finished: bool) -> dict[str, float]:
        seconds = perf_counter() - self._marks[0] if self._marks else 0.0
        if finished:
            steps, each = planned, seconds / max(planned, 1)
        else:  # The last step is cut short, and a card may be a step behind the marks. Neither moves the median.
            times = [end - start for start, end in itertools.pairwise(self._marks)]
            steps, each = min(len(times), planned), statistics.median(times or [0.0])
        return {
            "seconds": round(seconds, 4),
            "steps": steps,
            "steps_planned": planned,
            "ms_per_step": round(1000 * each, 1),
        }
