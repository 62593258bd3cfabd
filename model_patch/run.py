"""One sampling run, from before ComfyUI loads the model until its status is published."""

import logging
import time
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.backend import Refusal
from . import status
from .families import family_of
from .host import overrides, patchers
from .host.reloading import loading_once
from .host.sampling import wrap_forward
from .host.types import Executor, Guider, Patcher, Transformer
from .linear.plan import Plan, plan_for
from .linear.policy import Policy
from .report import features
from .report.counters import BLOCK, Report
from .runtime import finite
from .runtime.context import RunContext
from .runtime.family import Family, Runner
from .runtime.placement import Placement, place
from .runtime.state import state_for
from .settings import Settings

LOG = logging.getLogger(__name__)
OFF = Refusal("the mode is off")
SECOND_MODEL = Refusal("the guider or a patch brings a second model, and only the first is sped up")

_logged: set[Refusal] = set()


class StrictError(RuntimeError):
    """Something fell back, and the user asked to be stopped rather than slowed."""


class Prepared(NamedTuple):
    """What is settled for one card's network before it is loaded."""

    family: Family
    plan: Plan
    placement: Placement


class Run:
    def __init__(self, settings: Settings, guider: Guider) -> None:
        self._settings, self._guider, self._patcher = settings, guider, guider.model_patcher
        self._refusal = OFF if settings.mode == "off" else status.model_refusal(self._patcher)
        self._report = Report(features.left_out(settings))
        self._card_reports: list[Report] = []
        self._prepared: dict[Transformer, Prepared] = {}
        self._runners: dict[Transformer, Runner] = {}
        self._cleanup = ExitStack()
        self._off_card = self._cleanup.enter_context(ExitStack())
        self._started: float | None = None

    def sample(
        self,
        executor: Executor[Guider],
        noise: Tensor,
        latent: Tensor,
        sampler: object,
        sigmas: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        try:
            with self._cleanup:
                self._prepare()
                output = executor(noise, latent, sampler, sigmas, *args, **kwargs)
            self._require_finite(output, latent)
            return output
        except BaseException as error:
            self._report.note(f"The run stopped early: {str(error) or type(error).__name__}")
            raise
        finally:
            self._publish(len(sigmas) - 1)

    def _prepare(self) -> None:
        wrap_forward(self._guider, self._stock_forward if self._refusal else self._forward)
        if self._refusal is OFF:
            return
        if self._refusal:
            self._on_fallback(BLOCK, self._refusal)
            self._report.count(BLOCK, self._refusal, calls=0)
            return
        for patcher in patchers.on_each_card(self._patcher):
            self._prepare_card(patcher)
        copies = [prepared.plan.copies.patcher for prepared in self._prepared.values() if prepared.plan.copies]
        for patcher in (self._patcher, *copies):
            self._cleanup.enter_context(loading_once(patcher))
        if copies:
            self._cleanup.enter_context(overrides.loaded_with(self._patcher, copies))

    def _prepare_card(self, patcher: Patcher) -> None:
        network, device = patchers.network(patcher), patcher.load_device
        family, state = family_of(network), state_for(network, device)
        assert family is not None
        state.user, state.running = id(self._patcher), True
        self._cleanup.callback(state.finish)
        policy = Policy.of(self._settings, device, patchers.compute_dtype(patcher))
        plan = plan_for(patcher, self._patcher, policy, family.roles)
        placement = place(patcher, plan)
        self._prepared[network] = Prepared(family, plan, placement)
        if saved := placement.modulation_bytes:
            self._report.note(f"Modulation weights stay off the card, which saves {saved / 1e9:.1f} GB.")
            self._cleanup.enter_context(overrides.smaller_by(patcher, saved))

    def _forward(self, executor: Executor[Transformer], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self._started = self._started or time.perf_counter()
        network = executor.class_obj
        if network not in self._prepared:
            self._report.count(BLOCK, SECOND_MODEL, _block_count(network))
            self._on_fallback(BLOCK, SECOND_MODEL)
            return executor(x, *args, **kwargs)
        if network not in self._runners:
            self._runners[network] = self._runner(network, x.dtype)
        return self._runners[network].forward(executor, x, *args, **kwargs)

    def _runner(self, network: Transformer, dtype: torch.dtype) -> Runner:
        on_cards: list[Patcher] = list(self._guider.model_options.get("multigpu_clones", {}).values()) or [
            self._patcher
        ]
        patcher = next(patcher for patcher in on_cards if patchers.network(patcher) is network)
        family, plan, placement = self._prepared[network]
        if dtype != plan.policy.dtype:  # a wrapper has cast the input, so nothing that was planned holds
            plan = Plan(Policy.of(self._settings, patcher.load_device, dtype), {})
        report = Report(features.left_out(self._settings), self._on_fallback)
        self._card_reports.append(report)
        bring_back = self._off_card.enter_context(overrides.off_card(placement.off_card))
        state = state_for(network, patcher.load_device)
        runner = family.runner(RunContext(patcher, plan, state, report, bring_back, several_cards=len(on_cards) > 1))
        self._cleanup.callback(runner.close)
        return runner

    def _stock_forward(self, executor: Executor[object], *args: Any, **kwargs: Any) -> Tensor:
        self._started = self._started or time.perf_counter()
        self._report.count(BLOCK, self._refusal, _block_count(patchers.network(self._patcher)))
        return executor(*args, **kwargs)

    def _on_fallback(self, feature: str, refusal: Refusal) -> None:
        if self._settings.strict:
            raise StrictError(f"Qwen Fast is strict, and {_describe(feature, refusal)}")
        if feature == BLOCK:
            self._off_card.close()  # stock's block reads those weights at every step
        if refusal not in _logged:
            _logged.add(refusal)
            LOG.warning("Qwen Fast: %s", _describe(feature, refusal))

    def _require_finite(self, output: Tensor, latent: Tensor) -> None:
        if finite.is_finite([output]):
            return
        text = [cond.get("cross_attn") for conds in self._guider.original_conds.values() for cond in conds]
        options = self._guider.model_options["transformer_options"]
        cause = finite.likely_cause(self._settings.mode, self._patcher, options, [latent, *text])
        message = f"Sampling gave NaN or infinite values, which would make a black image. Likely cause: {cause}."
        if self._refusal is not OFF:
            raise RuntimeError(message)
        self._report.note(message)
        LOG.warning("Qwen Fast: %s", message)

    def _publish(self, steps: int) -> None:
        for report in self._card_reports:
            self._report.merge(report)
        seconds = time.perf_counter() - self._started if self._started else 0.0
        counted = status.from_counters(self._patcher, self._settings.mode, self._report)
        timing = {"seconds": round(seconds, 4), "steps": steps, "ms_per_step": round(1000 * seconds / max(steps, 1), 1)}
        status.publish(self._patcher, counted | timing | {"notes": self._report.notes})
        # ComfyUI may keep the wrappers a while, and they must not keep the model.
        self._runners.clear()
        self._prepared.clear()
        self._card_reports.clear()


def _block_count(network: Transformer) -> int:
    return len(getattr(network, "transformer_blocks", ()))


def _describe(feature: str, refusal: Refusal) -> str:
    subject = "stock's block runs" if feature == BLOCK else f"{feature} fell back"
    return f"{subject}: {refusal.reason}. {refusal.fix or ''}".rstrip()
