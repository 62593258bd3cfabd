"""Operands and measures that the kernel tests share."""

import torch

from qwen_fast.kernels.backend import INTERPRETED
from qwen_fast.kernels.dispatch import Dispatcher
from qwen_fast.kernels.formats import Format, Quantized, Weight
from qwen_fast.kernels.quantize import quantize
from qwen_fast.model_patch.report.counters import Report

ON_GPU = torch.cuda.is_available() and not INTERPRETED
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
HALVES = [torch.float16, torch.bfloat16] if ON_GPU else [torch.float16]  # the interpreter truncates to bf16


def noise(*shape, dtype=torch.float16, scale=1.0, device=DEVICE):
    return (torch.randn(shape, device=device) * scale).to(dtype)


def poisoned(*shape, dtype=torch.float16):
    return torch.full(shape, torch.nan, dtype=dtype, device=DEVICE)


def error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def run_native(operation, *args):
    report = Report()
    Dispatcher(report, {}).run(operation, *args)
    assert report.tally == {(operation.feature, None): 1}


def empty_quantized(shape, format):
    data = torch.empty(shape, dtype=format.dtype, device=DEVICE)
    return Quantized(data, poisoned(*shape[:2], dtype=torch.float32), format)


def quantized(x, format):
    out = empty_quantized(x.shape, format)
    quantize.reference(x, out)
    return out


def quantized_weight(matrix, bias, format):
    rows = quantized(matrix[None], format)
    return Weight(rows.data[0], bias, rows.scale[0])


def rope_table(batch, rows, dtype):
    angle = torch.rand(batch, rows, 64, device=DEVICE) * 7
    return torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], -1).unflatten(-1, (2, 2)).to(dtype)


def gate_case(layout, dtype, batch=2, rows=37, width=200, device=DEVICE):
    """A residual, an update and a gate in one of the four layouts."""
    residual = noise(batch, rows, width, dtype=dtype, device=device)
    if layout == "transposed-row":
        residual = residual.transpose(1, 2).contiguous().transpose(1, 2)
    shape = {"full": (batch, rows, width), "token": (batch, rows, 1)}.get(layout, (1, 1, width))
    return residual, noise(batch, rows, width, dtype=dtype, device=device), noise(*shape, dtype=dtype, device=device)


GATE_LAYOUTS = ["full", "row", "token", "transposed-row"]
# Half a step of each format, relative to a Gaussian row.
QUANTISING_ERROR = {Format.FP8: 0.03, Format.INT8: 0.012, Format.ROTATED_INT8: 0.012}
