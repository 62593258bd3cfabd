"""Follows a sampler's steps."""

from collections.abc import Callable
from typing import Any

from comfy.patcher_extension import WrappersMP

from ..settings import KEY
from .types import Executor, Guider

CALLBACK = 3  # its place among the arguments of a sampler's `sample`


def after_each_step(guider: Guider, on_step: Callable[[], None]) -> None:
    """For this run only. It joins in at the sampler itself, since a wrapper further out may replace the callback."""

    def sample(executor: Executor[object], *args: Any, **kwargs: Any) -> Any:
        if len(args) <= CALLBACK or not callable(args[CALLBACK]):
            return executor(*args, **kwargs)

        def callback(*step: Any, **named: Any) -> Any:
            on_step()
            return args[CALLBACK](*step, **named)

        return executor(*args[:CALLBACK], callback, *args[CALLBACK + 1 :], **kwargs)

    wrappers = guider.model_options["transformer_options"].setdefault("wrappers", {})
    wrappers[WrappersMP.SAMPLER_SAMPLE] = {**wrappers.get(WrappersMP.SAMPLER_SAMPLE, {}), KEY: [sample]}
