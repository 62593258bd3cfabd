"""The ways in which the models launch each kernel. Every option that leads to other code has a variant."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.attention import attention
from ...kernels.backend import fp8_dot
from ...kernels.bias_rope import bias_rope
from ...kernels.cards import Card
from ...kernels.channel_norm import ChannelNorm, channel_norm
from ...kernels.dequantize import dequantize
from ...kernels.flat_swiglu import flat_swiglu
from ...kernels.formats import FP8_TYPES, Format, LowRank, Quantized, Weight
from ...kernels.gemm_8bit import multiply
from ...kernels.gguf_types import PACKINGS, plain_packing
from ...kernels.kitchen_layouts import MXFP8, NVFP4, W4A4, W4A8
from ...kernels.low_rank import project_down
from ...kernels.norm_modulate import norm_modulate
from ...kernels.qk_norm_rope import HeadNorms, Prefix, Rope, qk_norm_rope
from ...kernels.quantize import quantize
from ...kernels.requantize import requantize
from ...kernels.residual_gate import Gated, residual_gate
from ...kernels.residual_norm import Norm, residual_norm
from ...kernels.swiglu import swiglu
from ...kernels.text_linear import text_linear
from ...kernels.unpack import unpack
from ...kernels.unpack_rotated import unpack_rotated
from ...kernels.upcast import upcast
from ...kernels.wide_attention import wide_attention

WIDTH, HIDDEN, RANK = 3072, 12288, 64
E4M3, INT8, HALF = torch.float8_e4m3fn, Format.ROTATED_INT8, "16 bits"


class Variant(NamedTuple):
    name: str
    launch: Callable[[], None]
    products: tuple[str, ...] = ()  # what it multiplies in on tensor cores; the first is its inner loop's
    heaviest: bool = False  # of its kernel, in that arithmetic


def variants(gpu: Card, rows: int = 64) -> Iterator[Variant]:
    formats = [INT8, Format.FP8] if fp8_dot(gpu) else [INT8]
    yield from _rowwise(rows, formats)
    yield from _text(rows, formats)
    yield from _image(rows, formats, gpu)
    yield from _weights()
    yield from _kitchen_weights()
    yield from _encoder(rows)
    yield from _vae(rows)


def _empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(shape, dtype=dtype)


def _tokens(rows: int, width: int, format: Format) -> Quantized:
    return Quantized(_empty(1, rows, width, dtype=format.dtype), _empty(1, rows, dtype=torch.float32), format)


def _weight(dtype: torch.dtype, scales: int = 0, lora: LowRank | None = None) -> Weight:
    """Plain fp8 files keep the bias in fp8 too."""
    bias = _empty(WIDTH, dtype=dtype if dtype in FP8_TYPES and not scales else torch.bfloat16)
    return Weight(
        _empty(WIDTH, WIDTH, dtype=dtype), bias, _empty(scales, dtype=torch.float32) if scales else None, lora
    )


def _lora(rows: int) -> LowRank:
    return LowRank(_empty(RANK, WIDTH), _empty(WIDTH, RANK), _empty(RANK, dtype=torch.float32), _empty(1, rows, RANK))


def _type(format: Format) -> str:
    return "fp8" if format is Format.FP8 else "int8"


def _rowwise(rows: int, formats: list[Format]) -> Iterator[Variant]:
    x, hidden, row = _empty(1, rows, WIDTH), _empty(1, rows, HIDDEN), _empty(1, 1, WIDTH)
    gated, across = Gated(x, row), _empty(1, WIDTH, 64).mT
    yield Variant("residual_gate", partial(residual_gate.native, x, gated, x), heaviest=True)
    yield Variant("residual_gate, transposed", partial(residual_gate.native, across, Gated(across, row), across))

    rope = partial(qk_norm_rope.native, x, x, HeadNorms(_empty(128), _empty(128), 1e-6))
    table = _empty(1, rows, 64, 2, 2)
    yield Variant("qk_norm_rope", partial(rope, Rope(table)))
    yield Variant("qk_norm_rope, fused in 16 bits", partial(rope, Rope(table, half_fma=True)))
    yield Variant("qk_norm_rope, prefix", partial(rope, Rope(table.float()), Prefix(x, x, x, x)), heaviest=True)

    for format in (None, Format.INT8, *formats):
        name, heaviest = format.value if format else HALF, format is INT8
        out, wide = (_tokens(rows, WIDTH, format), _tokens(rows, HIDDEN, format)) if format else (x, hidden)
        norm = partial(norm_modulate.native, x, row)
        yield Variant(f"norm_modulate, {name}, no shift", partial(norm, None, 1e-6, out))
        yield Variant(f"norm_modulate, {name}, gated", partial(norm, row, 1e-6, out, gated), heaviest=heaviest)
        yield Variant(f"swiglu, {name}", partial(swiglu.native, hidden, hidden, wide), heaviest=heaviest)
        if isinstance(out, Quantized) and isinstance(wide, Quantized):
            yield Variant(f"quantize, {name}", partial(quantize.native, x, out))
            yield Variant(f"quantize, {name}, wide", partial(quantize.native, hidden, wide), heaviest=heaviest)


def _text(rows: int, formats: list[Format]) -> Iterator[Variant]:
    x, tokens, factors = _empty(1, rows, WIDTH), _tokens(rows, WIDTH, INT8), _lora(rows)
    for lora, suffix in ((None, ""), (factors, ", LoRA")):
        weights = {
            HALF: _weight(x.dtype, lora=lora),
            "fp8 weight": _weight(E4M3, lora=lora),
            "scaled e5m2 weight": _weight(torch.float8_e5m2, 1, lora),
        }
        for name, weight in weights.items():
            launch = partial(text_linear.native, x, [weight] * 3, [x] * 3)
            yield Variant(f"text_linear, {name}{suffix}", launch, (HALF,), bool(lora) and name == "fp8 weight")
        if lora is None:
            launch = partial(text_linear.native, x, [_weight(torch.int8, WIDTH)], [x])
            yield Variant("text_linear, int8 weight", launch, (HALF,))
        launch = partial(text_linear.native, tokens, [_weight(torch.int8, WIDTH, lora)] * 3, [x] * 3)
        yield Variant(f"text_linear, int8{suffix}", launch, ("int8", HALF) if lora else ("int8",), bool(lora))
    for format in (None, *formats):
        launch = partial(
            project_down.native, _tokens(rows, WIDTH, format) if format else x, factors, _empty(1, rows, RANK)
        )
        yield Variant(f"project_down, {_type(format) if format else HALF}", launch, (HALF,), format is INT8)


def _image(rows: int, formats: list[Format], gpu: Card) -> Iterator[Variant]:
    x, (usual, *rivals) = _empty(1, rows, WIDTH), gpu.kind.tiles
    for format, tile in [*((format, usual) for format in formats), *((INT8, tile) for tile in rivals)]:
        name, product = f"gemm_8bit, {_type(format)}, {tile}", _type(format)
        launch = partial(multiply, tile, _tokens(rows, WIDTH, format))
        weight, tuned = _weight(format.dtype, WIDTH), _weight(format.dtype, WIDTH, _lora(rows))
        yield Variant(name, partial(launch, weight, x), (product,))
        yield Variant(f"{name}, GELU", partial(launch, weight, x, True), (product,))
        yield Variant(f"{name}, LoRA", partial(launch, tuned, x), (product, HALF))
        yield Variant(f"{name}, LoRA, GELU", partial(launch, tuned, x, True), (product, HALF), tile == usual)
        if format is Format.FP8:
            yield Variant(f"{name}, no scale", partial(launch, _weight(E4M3), x), (product,))
            yield Variant(f"{name}, one scale", partial(launch, _weight(E4M3, 1), x), (product,))
    if gpu.hopper:
        yield Variant("attention", partial(attention.native, x, x, x, WIDTH // 128, x), (HALF,), heaviest=True)


def _encoder(rows: int) -> Iterator[Variant]:
    x, wide = _empty(rows, 24, 128), partial(_empty, dtype=torch.float32)
    norm = partial(residual_norm.native, wide(rows, WIDTH), x, Norm(wide(WIDTH), wide(WIDTH), 1e-6), x)
    rope = partial(bias_rope.native, x, wide(24, 128), Norm(wide(20, 128), None, 1e-6), wide(rows, 128), 20)
    yield Variant("residual_norm", norm, heaviest=True)
    yield Variant("bias_rope, to fp32", partial(rope, wide(*x.shape)), heaviest=True)
    yield Variant("bias_rope, to 16 bits", partial(rope, x))
    yield Variant("flat_swiglu", partial(flat_swiglu.native, x, x, x), heaviest=True)


def _vae(rows: int) -> Iterator[Variant]:
    for width in (96, 192, 384, 768, 1152):
        x, row = _empty(rows, width), _empty(width)
        launch = partial(channel_norm.native, x, row, x, ChannelNorm(row, 1.0, silu=True), x)
        yield Variant(f"channel_norm, {width} channels", launch, heaviest=width == 1152)
    x = _empty(rows, 16).zero_()
    yield Variant("wide_attention", partial(wide_attention.native, x, x, x, x), heaviest=True)


def _weights() -> Iterator[Variant]:
    out, lora, rotated = _empty(WIDTH, WIDTH), _lora(1), _tokens(WIDTH, HIDDEN, INT8)
    yield Variant("upcast, fp8", partial(upcast.native, _weight(E4M3), out))
    yield Variant("upcast, int8, row scales", partial(upcast.native, _weight(torch.int8, WIDTH), out))
    yield Variant("upcast, e5m2, row scales", partial(upcast.native, _weight(torch.float8_e5m2, WIDTH), out))
    yield Variant("upcast, 16 bits, LoRA", partial(upcast.native, _weight(out.dtype, lora=lora), out), (HALF,))
    yield Variant("upcast, fp8, LoRA", partial(upcast.native, _weight(E4M3, 1, lora), out), (HALF,), heaviest=True)
    for dtype, scale in zip(FP8_TYPES, (_empty(1, dtype=torch.float32), None), strict=True):
        launch = partial(unpack_rotated.native, _empty(WIDTH, HIDDEN, dtype=torch.uint8), plain_packing(dtype))
        yield Variant(f"unpack_rotated, {dtype}", partial(launch, rotated, scale))
    for name, packing in PACKINGS.items():
        stored, wide = (_empty(WIDTH, n // packing.values * packing.size, dtype=torch.uint8) for n in (WIDTH, HIDDEN))
        heaviest = name == "Q5_K"
        yield Variant(f"unpack, {name}", partial(unpack.native, Weight(stored), packing, out))
        launch = partial(unpack.native, Weight(stored, lora=lora), packing, out)
        yield Variant(f"unpack, {name}, LoRA", launch, (HALF,), heaviest)
        yield Variant(f"unpack_rotated, {name}", partial(unpack_rotated.native, wide, packing, rotated), (), heaviest)


def _kitchen_weights() -> Iterator[Variant]:
    out, lora, rotated = _empty(WIDTH, WIDTH), _lora(1), _tokens(WIDTH, HIDDEN, INT8)
    data, narrow, wide = (_empty(WIDTH, WIDTH, dtype=dtype) for dtype in (torch.uint8, E4M3, torch.float32))
    weight = Weight(data, None, wide, block_scale=narrow)
    for layout, stored in ((NVFP4, weight), (MXFP8, weight._replace(scale=None))):
        name, heaviest = layout.name, layout is NVFP4
        yield Variant(f"dequantize, {name}", partial(dequantize.native, stored, layout, out))
        launch = partial(dequantize.native, stored._replace(lora=lora), layout, out)
        yield Variant(f"dequantize, {name}, LoRA", launch, (HALF,), heaviest)
        yield Variant(f"requantize, {name}", partial(requantize.native, stored, layout, rotated), (), heaviest)
    for name, layout, stored in (
        ("w4a4", W4A4, weight._replace(block_scale=None)),
        ("w4a8", W4A8, weight._replace(codebook=wide)),
        ("w4a8, even levels, fp32 scales", W4A8, weight._replace(block_scale=wide)),
    ):
        yield Variant(f"dequantize, {name}", partial(dequantize.native, stored, layout, rotated.data[0]))
