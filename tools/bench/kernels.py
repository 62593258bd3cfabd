"""Times each kernel against what would run without it, at the shapes of a 1024² step, and against memory bandwidth."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...kernels.attention import attention
from ...kernels.backend import Refusal, card, device_refusal
from ...kernels.formats import Format, Quantized, Weight
from ...kernels.gemm_8bit import gemm_8bit
from ...kernels.norm_modulate import norm_modulate
from ...kernels.operation import Operation
from ...kernels.qk_norm_rope import HeadNorms, Rope, qk_norm_rope
from ...kernels.quantize import quantize
from ...kernels.residual_gate import Gated, residual_gate
from ...kernels.swiglu import swiglu
from ...kernels.text_linear import text_linear, text_qkv
from ...kernels.upcast import upcast
from ...model_patch.host.attention import int8_attention

ROWS, TEXT_ROWS, WIDTH, HIDDEN, HEADS = 4096, 64, 3072, 12288, 24
WIDTH_21 = 4096
BACKENDS = (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION)
OPERAND_SETS = 4  # taken in turn, so that the L2 cache does not serve them
ROUNDS = 5
Call = Callable[[], object]


class Case(NamedTuple):
    name: str
    ours: Call
    other: Call
    against: str = "eager"
    moved: int = 0  # bytes that have to cross the memory bus, for kernels that it bounds


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _quantized(x: Tensor, format: Format) -> Quantized:
    out = Quantized(torch.empty_like(x, dtype=format.dtype), x.new_empty(x.shape[:-1], dtype=torch.float32), format)
    quantize.reference(x, out)
    return out


def _against_eager(name: str, operation: Operation[...], moved: int, *args: Any) -> Case:
    return Case(name, partial(operation.native, *args), partial(operation.reference, *args), moved=moved)


def _rowwise() -> Iterator[Case]:
    from comfy.ldm.flux.math import apply_rope1

    (x, y, out), row, (gate, up) = _noise(3, 1, ROWS, WIDTH), _noise(1, 1, WIDTH), _noise(2, 1, ROWS, HIDDEN)
    size, norms = x.nbytes, HeadNorms(_noise(128), _noise(128), 1e-6)
    yield _against_eager("residual_gate", residual_gate, 3 * size, x, Gated(y, row), out)
    yield _against_eager("norm_modulate", norm_modulate, 2 * size, x, row, row, 1e-6, out)
    yield _against_eager("norm_modulate, gated", norm_modulate, 4 * size, x, row, row, 1e-6, out, Gated(y, row))
    yield _against_eager(
        "qk_norm_rope", qk_norm_rope, 4 * size, x, y, norms, Rope(_noise(1, ROWS, 64, 2, 2), apply_rope1)
    )
    yield _against_eager("swiglu", swiglu, 3 * up.nbytes, gate, up, torch.empty_like(up))
    yield _against_eager("quantize", quantize, 3 * up.numel(), up, _quantized(up, Format.ROTATED_INT8))
    stored = Weight(_noise(HIDDEN, WIDTH).to(torch.float8_e4m3fn))
    yield _against_eager("weight_upcast", upcast, 3 * HIDDEN * WIDTH, stored, _noise(HIDDEN, WIDTH))


def _text() -> Iterator[Case]:
    x, outs = _noise(1, TEXT_ROWS, WIDTH), list(_noise(3, 1, TEXT_ROWS, WIDTH))
    weights = [Weight(_noise(WIDTH, WIDTH), _noise(WIDTH)) for _ in outs]

    def separately() -> object:
        return [torch.nn.functional.linear(x, weight.data, weight.bias) for weight in weights]

    yield Case("text_qkv", partial(text_qkv.native, x, weights, outs), separately, "3 cuBLAS calls", 6 * WIDTH**2)
    stored = Weight(_noise(WIDTH, HIDDEN).to(torch.float8_e4m3fn), _noise(WIDTH))
    hidden = _noise(1, TEXT_ROWS, HIDDEN)
    yield _against_eager("text_linear, fp8", text_linear, WIDTH * HIDDEN, hidden, [stored], outs[:1])


def _products() -> Iterator[Case]:
    import comfy_kitchen

    x, matrix, bias, out = _noise(1, ROWS, HIDDEN), _noise(WIDTH, HIDDEN), _noise(WIDTH), _noise(1, ROWS, WIDTH)
    tokens, (data, scale, _) = _quantized(x, Format.ROTATED_INT8), _quantized(matrix, Format.ROTATED_INT8)
    weight = Weight(data, bias, scale)

    def int8() -> None:
        quantize.native(x, tokens)
        gemm_8bit.native(tokens, weight, out)

    kitchen = partial(comfy_kitchen.int8_linear, x, data, scale, bias, x.dtype, convrot=True)
    yield Case("quantize + gemm_8bit, int8", int8, kitchen, "comfy-kitchen")
    if card(x.device).fp8:
        rows, (data, scale, _) = _quantized(x, Format.FP8), _quantized(matrix, Format.FP8)
        operands = (rows.data[0], data.T, rows.scale[0, :, None], scale[None], bias)
        scaled_mm = partial(torch._scaled_mm, *operands, out_dtype=x.dtype, use_fast_accum=True)
        yield Case(
            "gemm_8bit, fp8", partial(gemm_8bit.native, rows, Weight(data, bias, scale), out), scaled_mm, "_scaled_mm"
        )
    if card(x.device).hopper:
        q, k, v, out = _noise(4, 1, ROWS + TEXT_ROWS, WIDTH)
        for backend in BACKENDS:
            yield Case(
                "attention",
                partial(attention.native, q, k, v, HEADS, out),
                partial(_sdpa, backend, q, k, v),
                backend.name.lower(),
            )


def _attention_in_8_bits() -> Iterator[Case]:
    """At 2.1's shapes. It rounds its operands to int8 at each call, and that is in its time."""
    kernel = int8_attention(torch.device("cuda"))
    if isinstance(kernel, Refusal):
        return
    for references in (0, 2):
        q, (k, v) = _noise(1, ROWS, WIDTH_21), _noise(2, 1, TEXT_ROWS + (1 + references) * ROWS, WIDTH_21)
        for backend in BACKENDS:
            ours, other = partial(kernel, *map(_by_head, (q, k, v))), partial(_sdpa, backend, q, k, v)
            yield Case(f"int8 attention, {references} references", ours, other, backend.name.lower())


def _by_head(x: Tensor) -> Tensor:
    return x.view(*x.shape[:2], -1, WIDTH // HEADS).transpose(1, 2)


def _sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(backend):
        return torch.nn.functional.scaled_dot_product_attention(_by_head(q), _by_head(k), _by_head(v))


def _microseconds(calls: list[Call]) -> float:
    """The calls queue up behind a long product, so that the time is the card's and not the launches'."""
    for call in calls:
        call()
    ballast, (start, end) = _noise(16384, 16384), (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(4):
        ballast @ ballast
    start.record()
    for call in calls * ROUNDS:
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3 / (len(calls) * ROUNDS)


def report() -> list[dict[str, Any]]:
    import comfy.model_management

    if refusal := device_refusal(comfy.model_management.get_torch_device()):
        return [{"skipped": refusal.reason}]
    source, target = _noise(2, 2**28)
    bandwidth = 2 * source.nbytes / _microseconds([partial(target.copy_, source)])
    records = []
    for group in (_rowwise, _text, _products, _attention_in_8_bits):
        for cases in zip(*(group() for _ in range(OPERAND_SETS)), strict=True):
            ours, other = _microseconds([case.ours for case in cases]), _microseconds([case.other for case in cases])
            name, _, _, against, moved = cases[0]
            share = f"{moved / ours / bandwidth:.0%}" if moved else ""
            times = {"µs": round(ours, 1), "against": against, "its µs": round(other, 1)}
            records.append(
                {"kernel": name, **times, "speed-up": round(other / ours, 2), "of a copy's bandwidth": share}
            )
    return records
