"""Runs each operation natively where it can, on its reference where it cannot, and counts which."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from .backend import KernelError, Refusal, build_refusal
from .operation import Operation, P

# Calls by feature and by the refusal that they met; None stands for a native call.
Tally = Counter[tuple[str, Refusal | None]]


@dataclass
class Dispatcher:
    off: dict[str, str] = field(default_factory=dict)  # features left out on purpose, with the reason
    broken: dict[str, Refusal] = field(default_factory=dict)  # features whose kernel did not build
    on_fallback: Callable[[str, Refusal], None] | None = None
    tally: Tally = field(default_factory=Counter)
    references: int = 0  # calls of a reference; unlike the kernels, these allocate memory

    def run(self, operation: Operation[P], /, *args: P.args, **kwargs: P.kwargs) -> None:
        if not self.attempt(operation, *args, **kwargs):
            self.references += 1
            operation.reference(*args, **kwargs)

    def attempt(self, operation: Operation[P], /, *args: P.args, **kwargs: P.kwargs) -> bool:
        """Runs the native kernel and returns True, or writes nothing and returns False."""
        feature = operation.feature
        if feature in self.off:
            return False
        refusal = self.broken.get(feature) or operation.refusal(*args, **kwargs)
        if refusal is None:
            try:
                operation.native(*args, **kwargs)
            except KernelError as error:
                refusal = self.broken[feature] = build_refusal(error)
        self.count(feature, refusal)
        return refusal is None

    def count(self, feature: str, refusal: Refusal | None = None, calls: int = 1) -> None:
        if feature in self.off:
            return
        self.tally[feature, refusal] += calls
        if refusal is not None and self.on_fallback is not None:
            self.on_fallback(feature, refusal)

    def add(self, tally: Tally) -> None:
        for (feature, refusal), calls in tally.items():
            self.count(feature, refusal, calls)

    @contextmanager
    def counting_into(self, tally: Tally) -> Iterator[None]:
        """Holds back the counts, and the reports of fallbacks, until they are passed to `add`."""
        saved = self.tally, self.on_fallback
        self.tally, self.on_fallback = tally, None
        try:
            yield
        finally:
            self.tally, self.on_fallback = saved
