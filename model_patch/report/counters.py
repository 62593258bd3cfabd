"""The counters of one run. Nothing else counts, so the status can say only what happened."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from ...kernels.backend import Refusal

# Calls by feature and by the refusal that they met; None stands for a native call.
Tally = Counter[tuple[str, Refusal | None]]
BLOCK = "block"  # counted like a feature: our forward is its native call, and stock's its fallback
STREAMED_BYTES = "streamed bytes"  # likewise: the bytes of blocks and prefixes that are copied to the card


class Speedup(NamedTuple):
    ratio: float  # the time of stock's block over ours
    advice: str | None  # what to try if ours is the slower


class Report:
    """One thread writes to it. With several cards each has its own, and `merge` joins them."""

    def __init__(
        self, off: Mapping[str, str] | None = None, on_fallback: Callable[[str, Refusal], None] | None = None
    ) -> None:
        self._off, self._on_fallback = dict(off or {}), on_fallback
        self._tally: Tally = Counter()
        self._notes: dict[str, None] = {}
        self._captures = 0
        self._speedup: Speedup | None = None

    @property
    def tally(self) -> Tally:
        return self._tally.copy()

    @property
    def off(self) -> dict[str, str]:
        """The features that are left out on purpose, with the reasons."""
        return dict(self._off)

    @property
    def notes(self) -> list[str]:
        return list(self._notes)

    @property
    def captures(self) -> int:
        """Block calls that recorded a graph."""
        return self._captures

    @property
    def speedup(self) -> Speedup | None:
        return self._speedup

    def is_off(self, feature: str) -> bool:
        return feature in self._off

    def leave_out(self, features: Iterable[str], reason: str, overrule: bool = True) -> None:
        """Without `overrule`, a feature that is already off keeps its reason."""
        self._off |= {feature: reason for feature in features if overrule or feature not in self._off}

    def note(self, text: str) -> None:
        self._notes[text] = None

    def record_speedup(self, ratio: float, advice: str | None) -> None:
        """Of several measurements the least stays. A slow block is no fallback, so `strict` lets it pass."""
        if self._speedup is None or ratio < self._speedup.ratio:
            self._speedup = Speedup(ratio, advice)

    def count(self, feature: str, refusal: Refusal | None = None, calls: int = 1) -> None:
        if feature in self._off:
            return
        self._tally[feature, refusal] += calls
        if refusal is not None and self._on_fallback is not None:
            self._on_fallback(feature, refusal)

    def count_capture(self) -> None:
        self._captures += 1

    def add(self, tally: Tally) -> None:
        for (feature, refusal), calls in tally.items():
            self.count(feature, refusal, calls)

    @contextmanager
    def deferred(self) -> Iterator[Tally]:
        """What is counted inside goes into the yielded tally, and raises no alarm until that is passed to `add`."""
        saved = self._tally, self._on_fallback
        self._tally, self._on_fallback = Counter(), None
        try:
            yield self._tally
        finally:
            self._tally, self._on_fallback = saved

    def merge(self, other: "Report") -> None:
        self._tally.update(other._tally)
        self._off |= other._off
        self._notes |= other._notes
        self._captures += other._captures
        if other._speedup is not None:
            self.record_speedup(*other._speedup)
