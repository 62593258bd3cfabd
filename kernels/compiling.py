"""Compiles several kernels at once. At their first launches Triton would compile them in turn, on one core."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch

LOG = logging.getLogger(__name__)
Build = Callable[[], object]
_queued: ContextVar[dict[object, list[Build]] | None] = ContextVar("builds by variant", default=None)


@contextmanager
def compile_only(device: torch.device) -> Iterator[None]:
    """Inside, no kernel starts, so what the code computes is rubbish. Afterwards its kernels are ready to launch."""
    queued: dict[object, list[Build]] = {}
    token = _queued.set(queued)
    try:
        yield
    finally:
        _queued.reset(token)
    if device.type == "cuda" and queued:
        _build(device, _driver)  # or each thread would build one
        with ThreadPoolExecutor() as pool:
            for builds in queued.values():  # most launches of one variant need the same binary
                pool.submit(_build, device, *builds)


def queue_if_compile_only(kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any]) -> bool:
    """Whether this launch is only to be compiled."""
    queued = _queued.get()
    if queued is not None:
        queued.setdefault(_variant(kernel, args, options), []).append(partial(_launcher, kernel, grid, args, options))
    return queued is not None


def _variant(kernel: Any, args: tuple[Any, ...], options: dict[str, Any]) -> object:
    """Launches that differ in this need a binary each. Compile-time arguments have names in upper case."""
    named = zip(kernel.arg_names, args, strict=True)
    kinds = (value if name.isupper() else getattr(value, "dtype", type(value)) for name, value in named)
    return kernel, tuple(kinds), tuple(options.items())


def _driver() -> object:
    from triton.runtime import driver

    return driver.active.get_current_target()


def _launcher(kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any]) -> object:
    """Giving the binary a grid loads it, for which Triton may have to run the C compiler."""
    return kernel.warmup(*args, grid=grid, **options)[grid]


def _build(device: torch.device, *builds: Build) -> None:
    try:
        with torch.cuda.device(device):
            for build in builds:
                build()
    except Exception as error:  # the launch will meet it again, and report it
        LOG.debug("Qwen Fast: a kernel was not compiled ahead.", exc_info=error)
