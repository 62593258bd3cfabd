"""Every kernel builds for every supported card, fits its shared memory, and needs no rebuild for a new length."""

import sys

import pytest
import torch

from qwen_fast.kernels import backend
from qwen_fast.kernels.attention import attention
from qwen_fast.kernels.backend import Card
from qwen_fast.kernels.formats import Format, LowRank, Quantized, Weight
from qwen_fast.kernels.gemm_8bit import gemm_8bit
from qwen_fast.kernels.gguf_types import PACKINGS
from qwen_fast.kernels.low_rank import project_down
from qwen_fast.kernels.norm_modulate import norm_modulate
from qwen_fast.kernels.qk_norm_rope import HeadNorms, Prefix, Rope, qk_norm_rope
from qwen_fast.kernels.quantize import quantize
from qwen_fast.kernels.residual_gate import Gated, residual_gate
from qwen_fast.kernels.swiglu import swiglu
from qwen_fast.kernels.text_linear import text_linear, text_qkv
from qwen_fast.kernels.unpack import unpack
from qwen_fast.kernels.unpack_rotated import unpack_rotated
from qwen_fast.kernels.upcast import upcast

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(backend.INTERPRETED, reason="the interpreter compiles nothing")
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 120: 99}
WIDTH = 3072


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def launch_all(rows, gpu):
    x, row = empty(1, rows, WIDTH), empty(1, 1, WIDTH)
    matrix, bias, scales = empty(WIDTH, WIDTH), empty(WIDTH), empty(WIDTH, dtype=torch.float32)
    plain_fp8 = Weight(matrix.view(torch.float8_e4m3fn)[:, :WIDTH].contiguous(), bias.to(torch.float8_e4m3fn))
    norms = HeadNorms(empty(128), empty(128), 1e-6)
    residual_gate.native(x, Gated(x, row), x)
    norm_modulate.native(x, row, row, 1e-6, x, Gated(x, row, True))
    qk_norm_rope.native(x, x, norms, Rope(empty(1, rows, 64, 2, 2), half_fma=True))
    qk_norm_rope.native(x, x, norms, Rope(empty(1, rows, 64, 2, 2, dtype=torch.float32)), Prefix(x, x, x, x))
    swiglu.native(x, x, x)
    text_qkv.native(x, [Weight(matrix, bias)] * 3, [x] * 3)
    text_linear.native(x, [plain_fp8], [x], True)
    upcast.native(plain_fp8, matrix)
    lora = LowRank(empty(64, WIDTH), empty(WIDTH, 64), empty(64, dtype=torch.float32), empty(1, rows, 64))
    project_down.native(x, lora, lora.projected)
    text_linear.native(x, [plain_fp8._replace(lora=lora)], [x], True)
    upcast.native(plain_fp8._replace(lora=lora), matrix)
    if gpu.hopper:
        attention.native(x, x, x, WIDTH // 128, x)
    for format in [Format.ROTATED_INT8, Format.FP8][: 1 + gpu.fp8]:
        tokens = Quantized(empty(1, rows, WIDTH, dtype=format.dtype), empty(1, rows, dtype=torch.float32), format)
        weight = Weight(empty(WIDTH, WIDTH, dtype=format.dtype), bias, scales)
        quantize.native(x, tokens)
        norm_modulate.native(x, row, row, 1e-6, tokens)
        gemm_8bit.native(tokens, weight, x, True)
        project_down.native(tokens, lora, lora.projected)
        gemm_8bit.native(tokens, weight._replace(lora=lora), x, True)
        if format is Format.ROTATED_INT8:
            text_qkv.native(tokens, [weight] * 3, [x] * 3)
    # GGUF's types differ only in integer arithmetic, so the cards share them out.
    share = list(SHARED_KIB).index(10 * gpu.capability[0] + gpu.capability[1])
    for packing in list(PACKINGS.values())[share :: len(SHARED_KIB)]:
        stored = empty(WIDTH, WIDTH // packing.values * packing.size, dtype=torch.uint8)
        rotated = Quantized(empty(1, WIDTH, WIDTH, dtype=torch.int8), scales[None], Format.ROTATED_INT8)
        unpack.native(Weight(stored, lora=lora if packing.values == 256 else None), packing, matrix)
        unpack_rotated.native(stored, packing, rotated)


class Target:
    """Stands in for Triton's CUDA driver: enough to compile for a card that is not here."""

    def __init__(self, arch):
        self.arch = arch

    def get_current_device(self):
        return f"sm_{self.arch}"

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return triton.backends.compiler.GPUTarget("cuda", self.arch, 32)


@pytest.mark.parametrize("arch", SHARED_KIB)
def test_kernels_build_once_and_fit(monkeypatch, arch):
    gpu, built = Card(divmod(arch, 10), 80), {}

    def compile_only(kernel, grid, *args, **options):
        compiled = kernel.warmup(*args, grid=grid, **options)
        built[compiled.hash] = compiled

    monkeypatch.setattr(triton.runtime.driver, "_active", Target(arch))
    for name, module in sys.modules.items():
        if name.startswith("qwen_fast.kernels.") and module is not backend:
            monkeypatch.setattr(module, "launch", compile_only, raising=False)
            monkeypatch.setattr(module, "card", lambda device: gpu, raising=False)
    launch_all(64, gpu)
    count = len(built)
    assert count >= 12
    assert all(kernel.asm["cubin"] and kernel.metadata.shared <= SHARED_KIB[arch] * 1024 for kernel in built.values())
    for rows in (1, 6, 77, 6889):
        launch_all(rows, gpu)
    assert len(built) == count
