"""Triton and the card: whether native kernels can run here, and how to launch one."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .cards import Card as Card

try:
    import triton as triton
    from triton import language
except Exception:  # A broken install raises more than ImportError.
    triton = language = None

tl: Any = language
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
OLDEST_TRITON = (3, 5)
OLDEST_CARD = (8, 0)
PTX = None if tl is None else tl.constexpr(not INTERPRETED)  # whether kernels may hold inline assembly
TRITON_PACKAGE = "triton-windows" if sys.platform == "win32" else "triton"


class Refusal(NamedTuple):
    """Why something could not run, and what the user can do about it."""

    reason: str
    fix: str | None = None


class KernelError(RuntimeError):
    """Triton could not build or start a kernel. Nothing was written."""


@functools.cache
def card(device: torch.device) -> Card:
    if device.type != "cuda":  # Triton's interpreter
        return Card((8, 9), 4)
    properties = torch.cuda.get_device_properties(device)
    return Card((properties.major, properties.minor), properties.multi_processor_count)


def vendor_refusal(device: torch.device) -> Refusal | None:
    """Refuses all but NVIDIA cards. ROCm tensors also report `is_cuda`."""
    if torch.version.hip is not None:
        return Refusal("this PyTorch is built for ROCm (HIP), and the fast paths need an NVIDIA card")
    if device.type != "cuda":
        return Refusal(f"the model runs on {device.type.upper()}, and the fast paths need an NVIDIA card")
    return None


def device_refusal(device: torch.device) -> Refusal | None:
    """Decides from the architecture alone, since a trial launch can freeze an unsupported card."""
    interpreted = INTERPRETED and torch.version.hip is None
    if not interpreted and (refusal := vendor_refusal(device)):
        return refusal
    major, minor = card(device).capability
    if (major, minor) < OLDEST_CARD:
        return Refusal(f"this card is sm_{major}{minor}, and the kernels need sm_80 (RTX 30 series) or newer")
    install = f"In ComfyUI's Python, install the {TRITON_PACKAGE} release that matches your PyTorch."
    if triton is None:
        return Refusal("Triton is not installed, or does not import", install)
    if tuple(map(int, triton.__version__.split(".")[:2])) < OLDEST_TRITON:
        return Refusal(f"Triton {triton.__version__} is older than 3.5", "Update PyTorch and Triton together.")
    return None


def is_out_of_memory(error: Exception) -> bool:
    """Only PyTorch's allocator raises its own type for that; the driver and Triton do not."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error).lower()


def build_refusal(error: KernelError) -> Refusal:
    if type(error.__cause__).__name__ == "OutOfResources":
        return Refusal(f"a kernel does not fit this card ({error})")
    return Refusal(
        f"Triton could not compile or launch a kernel ({error})",
        "Triton needs a C compiler and Python's headers. On Linux, install gcc and python3-dev. "
        "In portable ComfyUI for Windows, add Python's include and libs folders to python_embeded.",
    )


def jit(*lengths: str) -> Callable[[Callable[..., Any]], Any]:
    """`triton.jit`, where the named arguments may change without a recompile. Harmless without Triton."""
    return lambda function: function if triton is None else triton.jit(function, do_not_specialize=list(lengths))


def descriptor(tensor: torch.Tensor, *tile: int) -> Any:
    """Lets a kernel move tiles with Hopper's tensor memory accelerator, which reads zeros past the edge."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    return TensorDescriptor.from_tensor(tensor, list(tile))


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Starts a kernel. During graph capture every tensor must be older than the capture, or Triton rejects it."""
    try:
        kernel[grid](*args, **options)
    except Exception as error:
        if is_out_of_memory(error):
            raise torch.OutOfMemoryError(str(error)) from error
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise  # the capture may be at fault, and the kernel is tried again without one
        last_line = (str(error).strip().splitlines() or [""])[-1]
        raise KernelError(f"{type(error).__name__}: {last_line[:200]}") from error
