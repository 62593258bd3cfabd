"""Compiles our kernels for a card that is not here."""

import ast
import functools
import importlib
import inspect
import pkgutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any, NamedTuple
from unittest.mock import patch

from ... import kernels
from ...kernels import backend
from ...kernels.cards import Card


class _Driver(NamedTuple):
    """As much of Triton's CUDA driver as compiling needs."""

    architecture: int

    def get_current_device(self) -> str:
        return f"sm_{self.architecture}"

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> Any:
        return backend.triton.backends.compiler.GPUTarget("cuda", self.architecture, 32)


@functools.cache
def kernel_modules() -> list[ModuleType]:
    found = pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}.")
    return [importlib.import_module(module.name) for module in found]


def launched_kernels() -> set[str]:
    """The names of all that the source passes to `launch`."""
    nodes = (node for module in kernel_modules() for node in ast.walk(ast.parse(inspect.getsource(module))))
    calls = (node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == "launch")
    return {ast.unparse(call.args[0]) for call in calls}


@contextmanager
def compiling_for(gpu: Card) -> Iterator[list[Any]]:
    """Inside, each launch compiles its kernel and adds it to the list. Nothing runs, so any tensors will do."""
    built: list[Any] = []

    def compile_only(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        built.append(kernel.warmup(*args, grid=grid, **options))

    slot = "_active" if hasattr(backend.triton.runtime.driver, "_active") else "active"  # which Triton 3.4 has
    with ExitStack() as patches:
        patches.enter_context(patch.dict("os.environ", TRITON_OVERRIDE_ARCH=f"sm{gpu.architecture}"))
        patches.enter_context(patch.object(backend.triton.runtime.driver, slot, _Driver(gpu.architecture)))
        for module in kernel_modules():
            for name, stand_in in (("launch", compile_only), ("card", lambda device: gpu)):
                if hasattr(module, name):
                    patches.enter_context(patch.object(module, name, stand_in))
        yield built
