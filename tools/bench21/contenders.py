"""Times a cached step of Qwen-Image 2.1, in diffusers and under ComfyUI's sampler."""

import functools
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import comfy.model_management
import nodes
import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...model_patch.attach import with_settings
from ...model_patch.settings import Settings
from ...model_patch.status import last_status
from ..recipe21 import Recipe21
from ..seeded.qwen_image21 import seeded, twin

WARM_STEPS = 4  # the prefix, the first-use check, compiling and capture all fall within these
CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
Result = dict[str, Any]


class Clock:
    """Marks the end of each step. On a card the marks are events in its stream, so nothing waits before the last."""

    def __init__(self, device: torch.device) -> None:
        self._on_card = device.type == "cuda"
        self._marks: list[Any] = []

    def mark(self) -> None:
        if self._on_card:
            self._marks.append(torch.cuda.Event(enable_timing=True))
            self._marks[-1].record()
        else:
            self._marks.append(time.perf_counter())

    def median_ms(self) -> float:
        steps = pairwise(self._marks[WARM_STEPS - 1 :])
        if not self._on_card:
            return float(statistics.median(1000 * (end - start) for start, end in steps))
        self._marks[-1].synchronize()
        return float(statistics.median(start.elapsed_time(end) for start, end in steps))


class Contenders:
    """Holds the models, and builds each when it is first needed. Errors are those of the last step's output."""

    def __init__(self, recipe: Recipe21, side: int, tokens: int, steps: int) -> None:
        self._recipe, self._side, self._tokens, self._steps = recipe, side, tokens, WARM_STEPS + steps
        self._device = comfy.model_management.get_torch_device()
        self._dtype = torch.bfloat16 if self._device.type == "cuda" else torch.float32
        self._latent = seeded.seeded_latent21(side, side)
        self._steppers: dict[int, twin.Step] = {}

    @functools.cached_property
    def _patcher(self) -> Any:
        return seeded.load(self._recipe, self._dtype)

    @functools.cached_property
    def _twin(self) -> Any:
        return twin.build_twin(self._recipe, self._device, self._dtype)

    @torch.inference_mode()
    def diffusers(self, references: int, compiled: bool) -> Result:
        step, clock = self._stepper(references), Clock(self._device)
        x, timesteps = self._arguments(references)[:2]
        if compiled:
            _compile_blocks(self._twin.transformer_blocks)
        with _diffusers_settings(compiled):
            for _ in range(self._steps):
                output = step(x, timesteps)
                clock.mark()
        return {"ms": clock.median_ms(), "error": self._error(references, x, timesteps, output)}

    @torch.inference_mode()
    def mode(self, references: int, mode: str) -> Result:
        clock = Clock(self._device)
        last: list[Tensor] = []

        def watch(executor: Any, x: Tensor, timesteps: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            last[:] = x, timesteps, executor(x, timesteps, *args, **kwargs)
            clock.mark()
            return last[-1]

        model, text = with_settings(self._patcher, Settings(mode)), self._conditioning(references)
        model.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, __name__, watch)
        nodes.common_ksampler(model, 0, self._steps, 1.0, "euler", "simple", text, text, self._latent)
        status = last_status(model) or {}
        features = status["features"].items()
        return {
            "ms": clock.median_ms(),
            "error": self._error(references, *last),
            "blocks": status["blocks"],
            "graphs": status["graphs"],
            "fallbacks": {name: feature["reason"] for name, feature in features if feature["state"] == "fallback"},
            "notes": status["notes"],
        }

    def _conditioning(self, references: int) -> list[list[Any]]:
        sizes = [(self._side, self._side)] * references
        return seeded.seeded_conditioning21(self._tokens, context_dim=self._recipe.context_dim, references=sizes)

    def _arguments(self, references: int) -> tuple[Tensor, Tensor, Tensor, list[Tensor], list[int]]:
        return seeded.model_arguments(self._latent, self._conditioning(references), 0.5, self._device, self._dtype)

    def _stepper(self, references: int) -> twin.Step:
        """With its prefix cached. That happens eagerly, so that only the cached step is ever compiled."""
        if references not in self._steppers:
            x, timesteps, context, latents, slots = self._arguments(references)
            step = twin.stepper(self._twin, x, context, latents, slots)
            with _diffusers_settings(compiled=False):
                step(x, timesteps)
            self._steppers[references] = step
        return self._steppers[references]

    def _error(self, references: int, x: Tensor, timesteps: Tensor, output: Tensor) -> float:
        """The relative L2 distance from eager diffusers on the same input."""
        step = self._stepper(references)
        with _diffusers_settings(compiled=False):
            expected = step(x, timesteps).float()
        return float(torch.dist(output.float(), expected) / torch.linalg.vector_norm(expected))


def _compile_blocks(blocks: Any) -> None:
    """One compiled forward serves all blocks. The first gets a slice, whose batch stride would cost a second one."""
    compiled = torch.compile(type(blocks[0]).forward, fullgraph=True, dynamic=False)

    def forward(block: Any, hidden_states: Tensor, **others: Any) -> Any:
        return compiled(block, hidden_states.flatten().view_as(hidden_states), **others)

    for block in blocks:
        block.forward = functools.partial(forward, block)


@contextmanager
def _diffusers_settings(compiled: bool) -> Iterator[None]:
    """Without ComfyUI diffusers gets cuDNN's attention, which is the fastest; in this process it must be asked for."""
    with (
        torch.compiler.set_stance("default" if compiled else "force_eager"),
        sdpa_kernel(CUDNN_FIRST, set_priority=True),
    ):
        yield
