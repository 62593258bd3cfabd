"""Runs each operation natively where it can and on its reference where it cannot, and reports which."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from .backend import KernelError, Refusal, build_refusal
from .operation import Eager, Operation, P


class Counts(Protocol):
    """Whom a dispatcher reports to."""

    def is_off(self, feature: str) -> bool: ...

    def count(self, feature: str, refusal: Refusal | None = None) -> None: ...


class Dispatcher:
    def __init__(self, counts: Counts, broken: dict[str, Refusal]) -> None:
        """`broken` holds the features whose kernel cannot be built, and gains those that fail here."""
        self._counts, self.broken = counts, broken
        self._trace: list[Eager[Any]] | None = None

    def run(self, operation: Operation[P], /, *args: P.args, **kwargs: P.kwargs) -> None:
        if not self.attempt(operation, *args, **kwargs):
            self.call(operation.fallback, *args, **kwargs)

    def attempt(self, operation: Operation[P], /, *args: P.args, **kwargs: P.kwargs) -> bool:
        """Runs the native kernel and returns True, or writes nothing and returns False."""
        feature = operation.feature
        if self._counts.is_off(feature):
            return False
        refusal = self.broken.get(feature) or operation.refusal(*args, **kwargs)
        if refusal is None:
            try:
                operation.native(*args, **kwargs)
            except KernelError as error:
                refusal = self.broken[feature] = build_refusal(error)
        self._counts.count(feature, refusal)
        return refusal is None

    def call(self, step: Eager[P], /, *args: P.args, **kwargs: P.kwargs) -> None:
        if self._trace is not None:
            self._trace.append(step)
        step.function(*args, **kwargs)

    @contextmanager
    def tracing(self) -> Iterator[list[Eager[Any]]]:
        """Lists the steps that PyTorch runs meanwhile. Native kernels are left out, since none allocates."""
        self._trace = trace = list[Eager[Any]]()
        try:
            yield trace
        finally:
            self._trace = None
