"""Turns a failure of ours into a fallback. If the input is at fault, stock then raises its own error."""

from collections.abc import Callable
from typing import TypeVar

from ...kernels.advice import UPDATE
from ...kernels.backend import Refusal
from ..host.prefetch import fetches_undone_on_error
from ..host.sampling import must_propagate
from .context import RunContext

Result = TypeVar("Result")


def guarded(context: RunContext, what: str, work: Callable[[], Result]) -> Result | Refusal:
    """What `work` counts is passed on only if it succeeds, and only then, so the error of `strict` is never caught."""
    try:
        with context.report.deferred() as tally, fetches_undone_on_error(context.patcher.model):
            result = work()
    except Exception as error:
        if must_propagate(error):
            raise
        return Refusal(f"{what} failed ({error!r})", UPDATE)
    if not isinstance(result, Refusal):
        context.report.add(tally)
    return result
