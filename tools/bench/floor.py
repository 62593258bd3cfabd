"""The bf16 floor: the time of the blocks' cuBLAS GEMMs and cuDNN attention, with nothing between them."""

import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, scaled_dot_product_attention

from ..recipe import FULL_HEADS, HEAD_WIDTH, MODULATION, TEXT_STREAM, Recipe
from .plan import NEGATIVE_TOKENS, Job


def floor_seconds(job: Job, blocks: int, repeats: int) -> float:
    on_cuda = torch.cuda.is_available()
    image_tokens = (job.size // 16) ** 2 * (1 + job.references)
    passes = [job.tokens] if job.cfg == 1 else [job.tokens, NEGATIVE_TOKENS]
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if on_cuda else nullcontext():
        step = sum(_forward_seconds(_block(image_tokens, text, on_cuda), blocks, repeats, on_cuda) for text in passes)
    torch.cuda.empty_cache()
    return step * job.steps


def _block(image_tokens: int, text_tokens: int, on_cuda: bool) -> Callable[[], None]:
    """One block's weights serve for all: they are far larger than any card's cache."""

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device="cuda" if on_cuda else "cpu", dtype=torch.bfloat16 if on_cuda else None)

    products = [
        (
            random(text_tokens if layer.kind in TEXT_STREAM else image_tokens, layer.inputs),
            random(layer.outputs, layer.inputs).mul_(layer.inputs**-0.5),
            random(layer.outputs),
        )
        for layer in Recipe().block_layers(0)
        if layer.kind not in MODULATION
    ]
    query, key, value = (random(1, FULL_HEADS, text_tokens + image_tokens, HEAD_WIDTH) for _ in range(3))

    def run() -> None:
        scaled_dot_product_attention(query, key, value)
        for rows, weight, bias in products:
            linear(rows, weight, bias)

    return run


def _forward_seconds(block: Callable[[], None], blocks: int, repeats: int, on_cuda: bool) -> float:
    def seconds(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            block()
        if on_cuda:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    seconds(1)  # cuDNN plans this length
    return statistics.median(seconds(blocks) for _ in range(repeats))
