"""Times stock and each mode, under one progress bar.

They take turns, a run at a time and in a changing order, so that a card which heats up or gets busy slows them alike.
"""

import dataclasses
import logging
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import comfy.model_management
import comfy.utils
import nodes
import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from .. import attach, status
from ..host.sampling import is_cancel
from ..host.types import Executor, Guider, Patcher
from ..settings import KEY, Settings

LOG = logging.getLogger(__name__)
STOCK = "stock"
WARM_UP_STEPS = 4  # enough to load and patch the weights, compile, check, capture and replay
WATCHER = f"{KEY}_compare"
CALLBACK = 5  # its place among the arguments of ComfyUI's `outer_sample`


class Trial(NamedTuple):
    latents: Tensor  # of the last run, one for each picture
    seconds: list[float]  # of each timed run
    peak_bytes: int | None
    status: dict[str, Any]


class Trials:
    def __init__(
        self, model: Patcher, settings: Settings, modes: Sequence[str], runs: int, sampling: dict[str, Any]
    ) -> None:
        self._model, self._settings, self._modes, self._runs = model, settings, [STOCK, *modes], runs
        self._sampling = {"latent" if name == "latent_image" else name: value for name, value in sampling.items()}
        self._steps: int = sampling["steps"]
        self._warm_up = min(self._steps, WARM_UP_STEPS)
        self._turn_steps = self._warm_up + self._steps
        self._bar = comfy.utils.ProgressBar(runs * len(self._modes) * self._turn_steps)
        self._span = (0, 0)  # where the current run starts on the bar, and its length
        self._used: list[int] = []

    def run(self) -> tuple[dict[str, Trial], dict[str, str]]:
        """The trials by mode, and the errors of modes that failed. Stock's failure, or a strict one, is raised."""
        models = {mode: self._in_mode(mode) for mode in self._modes}
        trials: dict[str, Trial] = {}
        errors: dict[str, str] = {}
        for index, mode in enumerate(self._turns()):
            if mode in errors:
                continue
            try:
                trials[mode] = self._turn(models[mode], trials.get(mode), index * self._turn_steps)
            except Exception as error:
                if is_cancel(error) or mode == STOCK or self._settings.strict:
                    raise
                errors[mode] = f"{type(error).__name__}: {error}"
                LOG.warning("Qwen Speed Compare: mode %s failed: %s", mode, errors[mode])
        self._bar.update_absolute(self._bar.total)
        return {mode: trial for mode, trial in trials.items() if mode not in errors}, errors

    def _turns(self) -> list[str]:
        return [mode for run in range(self._runs) for mode in (self._modes[::-1] if run % 2 else self._modes)]

    def _in_mode(self, mode: str) -> Patcher:
        settings = dataclasses.replace(self._settings, mode="off" if mode == STOCK else mode)
        model = attach.with_settings(self._model, settings)
        model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, WATCHER, self._watch)
        return model

    def _turn(self, model: Patcher, earlier: Trial | None, position: int) -> Trial:
        """The mode's trial, with one more run. Another mode has had the card since, so it warms up again."""
        _empty_card()
        self._sample(model, position, self._warm_up)
        self._used = [earlier.peak_bytes] if earlier and earlier.peak_bytes else []
        start = time.perf_counter()
        latent = self._sample(model, position + self._warm_up, self._steps)
        seconds = [*(earlier.seconds if earlier else ()), time.perf_counter() - start]
        last_run = status.last_status(model) or status.forecast(model)
        return Trial(_by_picture(latent), seconds, max(self._used, default=None), last_run)

    def _sample(self, model: Patcher, position: int, steps: int) -> Tensor:
        self._span = (position, steps)
        last_step = steps if steps < self._steps else None
        (output,) = nodes.common_ksampler(model, **self._sampling, last_step=last_step)
        latent: Tensor = output["samples"].cpu()  # waits for the card
        return latent

    def _watch(self, executor: Executor[Guider], *args: Any, **kwargs: Any) -> Tensor:
        """Replaces KSampler's callback, which would start a bar of its own and add previews to the time."""
        return executor(*args[:CALLBACK], self._on_step, *args[CALLBACK + 1 :], **kwargs)

    def _on_step(self, step: int, _denoised: Tensor, _latent: Tensor, total: int) -> None:
        # PyTorch's counters miss dynamic VRAM. Its allocators keep what a step frees, so the driver's is the peak.
        if self._model.load_device.type == "cuda":
            free, whole = torch.cuda.mem_get_info(self._model.load_device)
            self._used.append(whole - free)
        position, length = self._span
        self._bar.update_absolute(position + min(length, (step + 1) * length // max(total, 1)))


def _by_picture(latent: Tensor) -> Tensor:
    """Layered's frames are separate pictures, which the VAE would decode as a video."""
    return latent.transpose(1, 2).flatten(0, 1).unsqueeze(2) if latent.ndim == 5 else latent


def _empty_card() -> None:
    """Each turn starts alike: no text encoder, and nothing that the last one left."""
    management = comfy.model_management
    if hasattr(management, "reset_cast_buffers"):  # as ComfyUI does between nodes
        management.reset_cast_buffers()
    management.unload_all_models()
    management.soft_empty_cache()
