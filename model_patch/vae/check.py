"""The first-use check: our encoder or decoder against ComfyUI's own, on the user's card, weights and ComfyUI.

How much rounding moves the result depends on the weights, so the yardstick is stock's own error against fp32. The input
is a small pattern of our own. Were it the user's first picture, the verdict could differ after a restart.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ...kernels import compiling
from ...kernels.advice import UPDATE
from ...kernels.backend import Refusal
from ...kernels.dispatch import Dispatcher
from ..report.counters import Report
from .network import Network

LIMIT = 2.0  # times stock's error; on so few values, rounding alone can give more than 1
LATENT, PICTURE = (8, 12), (96, 128)
OTHER_SHAPE = Refusal("the first-use check found that stock's VAE gives another shape or type", UPDATE)
NOT_FINITE = Refusal("stock's VAE gives NaN or infinite values here", "Start ComfyUI with --bf16-vae.")


def pattern(channels: int, size: tuple[int, int]) -> Tensor:
    """Patches of colour with some grain, between -1 and 1."""
    generator = torch.Generator().manual_seed(0)
    coarse, grain = (torch.rand(1, channels, *shape, generator=generator) * 2 - 1 for shape in (LATENT, size))
    return (0.8 * torch.nn.functional.interpolate(coarse, size) + 0.2 * grain)[0]


def first_use(network: Network, stock: Callable[[Tensor], Tensor], given: Tensor) -> Refusal | None:
    """`stock` computes in the type of its input."""
    ops = Dispatcher(Report(), {})
    with compiling.compile_only(given.device):
        network(given, ops)
    ours, usual, truth = network(given, ops), stock(given), stock(given.float())
    if ops.broken:
        return next(iter(ops.broken.values()))
    if (ours.shape, ours.dtype) != (usual.shape, usual.dtype):
        return OTHER_SHAPE
    if not usual.isfinite().all():
        return NOT_FINITE
    ratio = float((ours - truth).norm() / (usual - truth).norm())
    if not ratio <= LIMIT:  # written so that NaN fails
        return Refusal(f"the first-use check found {ratio:.1f} times stock's error in the VAE", UPDATE)
    return None
