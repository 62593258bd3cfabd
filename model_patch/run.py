"""One sampling run, from before ComfyUI loads the model until its status is published."""

import logging
import time
from collections import Counter
from contextlib import ExitStack
from typing import Any

import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ..kernels.backend import Refusal
from ..kernels.dispatch import Dispatcher, Tally
from . import status
from .host import version as host
from .host.overrides import overriding
from .host.reloading import loading_once
from .host.residency import kept_off_card
from .qwen_image.runner import DualStream
from .qwen_image21.runner import SingleStream
from .report import features
from .runtime import finite, placement
from .runtime.context import Plan
from .runtime.placement import Placement
from .runtime.state import engine_for
from .settings import KEY, Settings

LOG = logging.getLogger(__name__)
RUNNERS: dict[str | None, Any] = {host.DUAL_STREAM: DualStream, host.SINGLE_STREAM: SingleStream}
OFF = Refusal("the mode is off")
SECOND_MODEL = Refusal("the guider or a patch brings a second model, and only the first is sped up")

_logged: set[Refusal] = set()


class StrictError(RuntimeError):
    """Something fell back, and the user asked to be stopped rather than slowed."""


class Run:
    def __init__(self, settings: Settings, guider: Any) -> None:
        self._settings, self._guider, self._patcher = settings, guider, guider.model_patcher
        self._refusal = OFF if settings.mode == "off" else status.model_refusal(self._patcher)
        self._stock = Dispatcher()  # counts the blocks of a run that is wholly stock's
        self._placements: dict[Any, Placement] = {}  # by diffusion model, as are the runners
        self._runners: dict[Any, Any] = {}
        self._plans: list[Plan] = []
        self._notes: list[str] = []
        self._cleanup = ExitStack()
        self._off_card = self._cleanup.enter_context(ExitStack())
        self._started: float | None = None

    def sample(
        self, executor: Any, noise: Tensor, latent: Tensor, sampler: Any, sigmas: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        try:
            with self._cleanup:
                self._prepare()
                output = executor(noise, latent, sampler, sigmas, *args, **kwargs)
            self._require_finite(output, latent)
            return output
        except BaseException as error:
            self._notes.append(f"The run stopped early: {str(error) or type(error).__name__}")
            raise
        finally:
            self._publish(len(sigmas) - 1)

    def _prepare(self) -> None:
        # Registered last, our wrapper sits under all others, such as EasyCache's, and right above the model.
        wrappers = self._guider.model_options["transformer_options"].setdefault("wrappers", {})
        if self._refusal:
            compiled = (
                "torch_compile_kwargs" in self._patcher.model_options
            )  # it would trace a wrapper inside the model
            place = WrappersMP.APPLY_MODEL if compiled else WrappersMP.DIFFUSION_MODEL
            wrappers[place] = {**wrappers.get(place, {}), KEY: [self._stock_forward]}
            if self._refusal is not OFF:
                self._on_fallback("block", self._refusal)
                self._stock.tally["block", self._refusal] = 0
            return
        wrappers[WrappersMP.DIFFUSION_MODEL] = {**wrappers.get(WrappersMP.DIFFUSION_MODEL, {}), KEY: [self._forward]}
        if self._patcher.get_additional_models_with_key("multigpu"):
            self._patcher.match_multigpu_clones()  # gives them this model's LoRAs
        for patcher in (self._patcher, *self._patcher.get_additional_models_with_key("multigpu")):
            self._place(patcher)
        extra = [placed.copies.patcher for placed in self._placements.values() if placed.copies]
        for patcher in (self._patcher, *extra):
            self._cleanup.enter_context(loading_once(patcher))
        if extra:  # ComfyUI then loads them together with the model, and makes room for all
            others = self._patcher.model_patches_models()
            self._cleanup.enter_context(overriding("model_patches_models", [(self._patcher, lambda: others + extra)]))

    def _place(self, patcher: host.Patcher) -> None:
        model = patcher.model.diffusion_model
        engine = engine_for(model, patcher.load_device)
        engine.user, engine.running = id(self._patcher), True
        self._cleanup.callback(engine.finish)
        runner = RUNNERS[host.family(model)]
        placed = placement.place(self._settings, patcher, self._patcher, runner)
        self._placements[model] = placed
        if placed.modulation_bytes:
            self._notes.append(
                f"Modulation weights stay off the card, which saves {placed.modulation_bytes / 1e9:.1f} GB."
            )
            self._cleanup.enter_context(overriding("size", [(patcher, patcher.model_size() - placed.modulation_bytes)]))

    def _forward(self, executor: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._started = self._started or time.perf_counter()
        model = executor.class_obj
        if model not in self._placements:
            self._stock.tally["block", SECOND_MODEL] += len(getattr(model, "transformer_blocks", ()))
            self._on_fallback("block", SECOND_MODEL)
            return executor(x, *args, **kwargs)
        if model not in self._runners:
            self._runners[model] = self._runner(model, x.dtype)
        return self._runners[model].forward(executor, x, *args, **kwargs)

    def _runner(self, model: Any, dtype: torch.dtype) -> Any:
        patchers = list(self._guider.model_options.get("multigpu_clones", {}).values()) or [self._patcher]
        patcher = next(patcher for patcher in patchers if patcher.model.diffusion_model is model)
        placed, engine = self._placements[model], engine_for(model, patcher.load_device)
        self._off_card.enter_context(kept_off_card(placed.off_card))
        copies = placed.copies.layers if placed.copies else {}
        plan = Plan(self._settings, patcher, engine, dtype, copies, len(patchers) == 1, self._on_fallback)
        self._plans.append(plan)
        runner = RUNNERS[host.family(model)](plan, model)
        self._cleanup.callback(runner.close)
        return runner

    def _stock_forward(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        self._started = self._started or time.perf_counter()
        blocks = getattr(self._patcher.model.diffusion_model, "transformer_blocks", ())
        self._stock.tally["block", self._refusal] += len(blocks)
        return executor(*args, **kwargs)

    def _on_fallback(self, feature: str, refusal: Refusal) -> None:
        if self._settings.strict:
            raise StrictError(f"Qwen Fast is strict, and {_describe(feature, refusal)}")
        if feature == "block":
            self._off_card.close()  # stock's block reads those weights at every step
        if refusal not in _logged:
            _logged.add(refusal)
            LOG.warning("Qwen Fast: %s", _describe(feature, refusal))

    def _require_finite(self, output: Any, latent: Tensor) -> None:
        if finite.is_finite([output]):
            return
        text = [cond.get("cross_attn") for conds in self._guider.original_conds.values() for cond in conds]
        options = self._guider.model_options["transformer_options"]
        cause = finite.likely_cause(self._settings.mode, self._patcher, options, [latent, *text])
        message = f"Sampling gave NaN or infinite values, which would make a black image. Likely cause: {cause}."
        if self._refusal is not OFF:
            raise RuntimeError(message)
        self._notes.append(message)
        LOG.warning("Qwen Fast: %s", message)

    def _publish(self, steps: int) -> None:
        tally: Tally = Counter()
        off = features.left_out(self._settings)
        for ops in (self._stock, *(plan.ops for plan in self._plans)):
            tally.update(ops.tally)
            off |= ops.off
        captures = sum(plan.captures for plan in self._plans)
        seconds = time.perf_counter() - self._started if self._started else 0.0
        report = status.from_counters(self._patcher, self._settings.mode, tally, off, captures)
        timing = {"seconds": round(seconds, 4), "steps": steps, "ms_per_step": round(1000 * seconds / max(steps, 1), 1)}
        notes = self._notes + [note for plan in self._plans for note in plan.notes]
        status.publish(self._patcher, report | timing | {"notes": list(dict.fromkeys(notes))})
        # ComfyUI may keep the wrappers a while, and they must not keep the model.
        self._runners.clear()
        self._plans.clear()
        self._placements.clear()


def _describe(feature: str, refusal: Refusal) -> str:
    subject = "stock's block runs" if feature == "block" else f"{feature} fell back"
    return f"{subject}: {refusal.reason}. {refusal.fix or ''}".rstrip()
