"""Triton's interpreter, in which a machine without a card runs the tests that are marked `kernels`."""

import functools
import os
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import numpy as np
import torch

TESTS = Path(__file__).resolve().parents[1]


@functools.cache
def start():
    """Triton picks its interpreter when it is imported, so this takes a process. It runs beside the other tests."""
    output = tempfile.TemporaryFile("w+")  # noqa: SIM115 (it lasts as long as the test run)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "kernels and not gpu", str(TESTS)]
    environment = {**os.environ, "TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT), output


def stop():
    if start.cache_info().currsize:
        start()[0].kill()


def adapt():
    _round_as_a_card_does()
    _multiply_with_blas()
    _reduce_whole_slices()
    _patch_the_language_once_a_launch()


def _round_as_a_card_does():
    """The interpreter loses the carry when it rounds to fp8, which halves one value in fifty. PyTorch does not."""
    import triton.language as tl
    from triton.runtime import interpreter

    convert, fp8 = interpreter._convert_float, {tl.float8e4nv: torch.float8_e4m3fn, tl.float8e5: torch.float8_e5m2}

    def converted(values, source, target, rounding):
        if source == tl.float32 and target in fp8:
            largest = torch.finfo(fp8[target]).max
            return torch.from_numpy(np.array(values)).clamp(-largest, largest).to(fp8[target]).view(torch.uint8).numpy()
        if source in fp8 and target == tl.float16:
            return torch.from_numpy(np.array(values).view(np.uint8)).view(fp8[source]).half().numpy().view(np.uint16)
        return convert(values, source, target, rounding)

    interpreter._convert_float = converted


def _patch_the_language_once_a_launch():
    """The interpreter does that again at every call of a helper, which takes a third of its time."""
    from triton.runtime import interpreter

    patch, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    def launch_afresh(*args, **kwargs):
        scopes.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _multiply_with_blas():
    """NumPy has fast products for fp32 and fp64 only. fp64 holds a sum of int8 products exactly.

    In fp32 the result depends on the tile's shape, which on a card it does not. So a LoRA's short sums take fp64 too.
    """
    from triton.runtime import interpreter

    def matmul(a, b, dtype):
        wide = np.float64 if np.issubdtype(dtype, np.integer) or a.shape[-1] <= 64 else np.float32
        return np.matmul(a.astype(wide), b.astype(wide)).astype(dtype)

    interpreter.np = types.SimpleNamespace(**vars(np) | {"matmul": matmul})


def _reduce_whole_slices():
    """The interpreter calls a reduction's function once for each element. This keeps its order, a slice at a time."""
    from triton.runtime.interpreter import ReduceOps

    by_element = ReduceOps.generic_reduce

    def by_slice(self, operands):
        if self.axis is None or len(operands[0].shape) == 1:
            return by_element(self, operands)

        def slices(index):
            taken = [index] if self.keep_dims else index
            return [self.to_tensor(x.handle.data.take(taken, self.axis), x.dtype) for x in operands]

        total = slices(0)
        for index in range(1, operands[0].handle.data.shape[self.axis]):
            total = self.combine_fn.fn(*total, *slices(index))
            total = total if isinstance(total, tuple) else (total,)
        return list(total)

    ReduceOps.generic_reduce = by_slice
