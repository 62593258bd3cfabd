"""Time, peak VRAM and error of Qwen Fast VAE beside stock's. Run it after `start_host`.

A call is timed as a node makes it, from RAM to RAM, with ComfyUI's loading.
"""

import inspect
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import comfy.ldm.wan.vae2_2
import comfy.sd
import torch
from torch import Tensor

from ...api_workflows.client import Json
from ...model_patch.vae.attach import with_precision
from ..host import GIB
from ..seeded import vae as seeded

REPEATS = 5
HEADER = f"{'VAE':<24}{'stock ms':>9}{'fast ms':>9}{'':7}{'stock GiB':>10}{'fast GiB':>9}{'':6}  error: stock, fast"


class Case(NamedTuple):
    family: str
    method: str
    side: int

    def __str__(self) -> str:
        return f"{self.family} {self.method} {self.side}"


CASES = [
    Case("20B", "decode", 1328),
    Case("20B", "decode", 2048),
    Case("20B", "encode", 1024),
    Case("2.1", "decode", 1024),
    Case("2.1", "encode", 1024),
]


class Contenders(NamedTuple):
    stock: Any
    fast: Any
    fp32: Any


def report() -> list[Json]:
    """Without a card it runs small VAEs on small pictures, which only shows that it works."""
    torch.backends.cudnn.allow_tf32 = False  # in this process of its own, and only the fp32 VAE is affected
    print(HEADER, flush=True)
    records = []
    with torch.inference_mode():
        for family, three in families():
            for case in (case for case in CASES if case.family == family):
                records.append(measure(case if torch.cuda.is_available() else case._replace(side=32), three))
                print(line(records[-1]), flush=True)
    return records


def families() -> Iterator[tuple[str, Contenders]]:
    width = seeded.FULL_WIDTH if torch.cuda.is_available() else 16
    yield "20B", _contenders(seeded.vae_weights(width))
    if "temporal_kernel" in inspect.signature(comfy.ldm.wan.vae2_2.WanVAE).parameters:
        yield "2.1", _contenders(seeded.vae_weights21(width))


def _contenders(weights: dict[str, Tensor]) -> Contenders:
    weights = seeded.with_wide_range(weights)
    stock, fp32 = (comfy.sd.VAE(dict(weights), dtype=dtype) for dtype in (torch.bfloat16, torch.float32))
    return Contenders(stock, with_precision(stock, "fast"), fp32)


def input_of(case: Case, vae: Any) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    if case.method == "encode":
        return torch.rand(1, case.side, case.side, vae.output_channels, generator=generator)
    side = case.side // vae.spacial_compression_decode()
    return torch.randn(1, vae.latent_channels, *[1] * (vae.latent_dim - 2), side, side, generator=generator)


def measure(case: Case, three: Contenders) -> Json:
    given = input_of(case, three.stock)
    truth = getattr(three.fp32, case.method)(given)
    stock, fast = (timed(getattr(vae, case.method), given) for vae in three[:2])
    figures = {
        name: {"ms": ms, "peak_gib": peak, "error": float((result - truth).norm() / truth.norm())}
        for name, (ms, peak, result) in (("stock", stock), ("fast", fast))
    }
    return {"case": str(case), **figures, "fell_back": torch.equal(stock[2], fast[2])}


def timed(call: Callable[[Tensor], Tensor], given: Tensor) -> tuple[float, float, Tensor]:
    """The median time, the most that PyTorch held beyond the weights, and the result."""
    result, given, seconds, peak = call(given), given.clone(), [], 0.0
    for _ in range(1 + REPEATS):
        given.view(-1)[0] = torch.rand(())  # or the picture would be remembered
        before = _start_counting()
        started = time.perf_counter()
        call(given)
        seconds.append(time.perf_counter() - started)
        peak = (torch.cuda.max_memory_allocated() - before) / GIB if torch.cuda.is_available() else 0.0
    return 1000 * statistics.median(seconds[1:]), peak, result


def _start_counting() -> int:
    if not torch.cuda.is_available():
        return 0
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_allocated()


def line(record: Json) -> str:
    stock, fast = record["stock"], record["fast"]
    share = f"{fast['peak_gib'] / stock['peak_gib']:6.2f}" if stock["peak_gib"] else " " * 6
    times = f"{stock['ms']:9.1f}{fast['ms']:9.1f}{stock['ms'] / fast['ms']:6.2f}x"
    peaks = f"{stock['peak_gib']:10.2f}{fast['peak_gib']:9.2f}{share}"
    remark = "  (fell back to stock)" if record["fell_back"] else ""
    return f"{record['case']:<24}{times}{peaks}  {stock['error']:12.2%}, {fast['error']:.2%}{remark}"
