"""Seeded VAEs, and what their tests ask of them."""

import functools
import inspect
from contextlib import contextmanager
from unittest.mock import patch

import comfy.sd
import pytest
import torch
from comfy.ldm.wan import vae2_2
from kernel_cases import INTERPRETED, ON_GPU

from qwen_fast.model_patch.report import vae as status
from qwen_fast.model_patch.report.counters import Report
from qwen_fast.nodes.vae import QwenFastVAE
from qwen_fast.tools.seeded import vae as seeded

HALF = torch.float16 if INTERPRETED else torch.bfloat16
WIDTH = 96 if ON_GPU else 16
HAS_2_1 = "temporal_kernel" in inspect.signature(vae2_2.WanVAE).parameters
FAMILIES = ["20B", pytest.param("2.1", marks=pytest.mark.skipif(not HAS_2_1, reason="needs a ComfyUI that has 2.1"))]


@functools.cache
def weights(family, width=WIDTH):
    plain = seeded.vae_weights21(width) if family == "2.1" else seeded.vae_weights(width, 0, 3 + (family == "Layered"))
    return seeded.with_wide_range(plain)


def stock(family="20B", dtype=HALF, width=WIDTH):
    return comfy.sd.VAE(dict(weights(family, width)), dtype=dtype)


def through_node(vae, precision="fast"):
    return QwenFastVAE.execute(vae, precision).result[0]


def picture(height=48, width=64, channels=3, seed=0, batch=1):
    """Smooth, with edges where it saturates, and some grain."""
    generator = torch.Generator().manual_seed(seed)
    coarse = torch.randn(batch, channels, 5, 5, generator=generator) * 0.5 + 0.5
    smooth = torch.nn.functional.interpolate(coarse, (height, width), mode="bicubic").movedim(1, -1)
    return (smooth + 0.03 * torch.randn(smooth.shape, generator=generator)).clamp(0, 1).contiguous()


def latent(vae, height=5, width=7, batch=1, frames=1):
    shape = (batch, vae.latent_channels, *[frames] * (vae.latent_dim == 3), height, width)
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


@contextmanager
def status_row():
    """The dictionary becomes the status's row for the calls made inside."""
    reports, row = [], {}

    def report(**options):
        reports.append(Report(**options))
        return reports[-1]

    with patch.object(status, "Report", report):
        yield row
    row |= status.row(sum((each.tally for each in reports[1:]), reports[0].tally))


def active(decoded=0, encoded=0, remembered=0):
    counts = {"decoded": decoded, "encoded": encoded, "remembered": remembered}
    return {"state": "active", "calls": sum(counts.values())} | counts
