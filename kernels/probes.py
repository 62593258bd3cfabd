"""Small real launches that tell what works on this card, with this Triton, PyTorch and comfy-kitchen."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from .backend import KernelError, Refusal, build_refusal, device_refusal
from .norm_modulate import norm_modulate
from .operation import half_refusal
from .qk_norm_rope import HEAD_WIDTH, HeadNorms, Rope, qk_norm_rope
from .residual_gate import Gated, residual_gate

# A different order of summation changes about one rounded value in 10**5, so a comparison needs millions of them.
VALUES = 2**23


def _noise(device: torch.device, dtype: torch.dtype, *shape: int) -> Tensor:
    generator = torch.Generator(device).manual_seed(shape[-1])  # the user's random state stays as it is
    return torch.randn(shape, generator=generator, device=device).to(dtype)


def native_refusal(device: torch.device, dtype: torch.dtype) -> Refusal | None:
    """Why no native kernel can run, if so."""
    return device_refusal(device) or half_refusal(torch.empty(1, device=device, dtype=dtype)) or _launch(device, dtype)


@functools.cache
def _launch(device: torch.device, dtype: torch.dtype) -> Refusal | None:
    x = torch.ones(1, 2, 1024, device=device, dtype=dtype)
    try:
        with torch.cuda.device_of(x):  # Triton launches on the current card, and ComfyUI has not chosen one yet
            residual_gate.native(x, Gated(x, x[:, :1].clone()), x)
    except KernelError as error:
        return build_refusal(error)
    return None if bool((x == 2).all()) else Refusal("a trial kernel gave a wrong result", "Reinstall Triton.")


@functools.cache
def norm_is_exact(device: torch.device, dtype: torch.dtype, width: int) -> bool:
    x = _noise(device, dtype, 1, _rows(device, width), width) * 3 + 1
    scale, shift = _noise(device, dtype, 2, 1, 1, width)
    ours, expected = torch.empty_like(x), torch.empty_like(x)
    norm_modulate.reference(x, scale, shift, 1e-6, expected)
    try:
        if norm_modulate.refusal(x, scale, shift, 1e-6, ours):
            return True  # the real call meets the same refusal, and reports it
        norm_modulate.native(x, scale, shift, 1e-6, ours)
    except KernelError:
        return True
    return torch.equal(ours, expected)


@functools.cache
def exact_rope_rounding(
    device: torch.device, dtype: torch.dtype, width: int, eager: Callable[[Tensor, Tensor], Tensor]
) -> bool | None:
    """The value of `Rope.half_fma` that gives `eager`'s bits, or None if neither does."""
    rows = _rows(device, 2 * width)
    source, table = _noise(device, dtype, 2, 1, rows, width), _noise(device, dtype, 1, rows, HEAD_WIDTH // 2, 2, 2)
    q_weight, k_weight = _noise(device, dtype, 2, HEAD_WIDTH)
    norms, expected = HeadNorms(q_weight, k_weight, 1e-6), source.clone()
    qk_norm_rope.reference(expected[0], expected[1], norms, Rope(table, eager))
    for half_fma in (True, False) if device.type == "cuda" else (False,):
        ours = source.clone()
        try:
            qk_norm_rope.native(ours[0], ours[1], norms, Rope(table, eager, half_fma))
        except KernelError:
            return half_fma  # the real call fails alike, and reports it
        if torch.equal(ours, expected):
            return half_fma
    return None


def _rows(device: torch.device, width: int) -> int:
    return VALUES // width if device.type == "cuda" else 8  # the interpreter is slow
