"""The status of a model's last run, built from counters."""

from copy import deepcopy
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ..kernels import probes
from ..kernels.backend import Refusal, vendor_refusal
from .families import family_of
from .host.patchers import compute_dtype, lineage, network
from .host.sampling import is_compiled
from .host.types import BaseModel, Patcher
from .host.version import version_refusal
from .report import features
from .report.counters import BLOCK, Report
from .settings import KEY, Settings

Status = dict[str, Any]
SCHEMA = 1
IDLE = {
    "cuda_graph": "no step repeated with its weights in place, so there was nothing to replay",
    "text_qkv": "no block ran with its weights in place",
}

_last: WeakKeyDictionary[BaseModel, Status] = WeakKeyDictionary()


def last_status(model: Patcher) -> Status | None:
    return deepcopy(_last.get(model.model))


def publish(patcher: Patcher, status: Status) -> None:
    for ancestor in lineage(patcher):  # for hook LoRAs ComfyUI samples a clone that has other modules
        _last[ancestor.model] = status


def from_counters(patcher: Patcher, mode: str, report: Report) -> Status:
    tally, off = report.tally, report.off
    stock = {refusal: calls for (name, refusal), calls in tally.items() if name == BLOCK and refusal}
    shown = [*features.CORE, *(name for name in features.SHOWN_WHEN_OFF if name in off), *(name for name, _ in tally)]
    entries = {}
    for name in dict.fromkeys(name for name in shown if name != BLOCK):
        refusals = {refusal: calls for (feature, refusal), calls in tally.items() if feature == name and refusal}
        if name in features.CORE:
            refusals |= stock
        calls, worst = tally[name, None], max(refusals, key=refusals.__getitem__, default=None)
        reason = off.get(name) or (None if calls or worst else IDLE.get(name, "no block ran"))
        entries[name] = _entry(calls, reason, worst)
    return {
        **_heading(patcher, mode),
        "blocks": {"pack": tally[BLOCK, None], "stock": sum(stock.values())},
        "graphs": {"captures": report.captures, "replays": tally["cuda_graph", None]},
        "features": entries,
        **({"block_speedup": round(report.speedup.ratio, 2)} if report.speedup else {}),
    }


def forecast(model: Patcher) -> Status:
    """What the card and the settings allow. Only a run can tell about layers, hooks and memory."""
    settings = model.get_attachment(KEY) or Settings()
    off, device = features.left_out(settings), model.load_device
    blocked = model_refusal(model)
    kernels = blocked or probes.native_refusal(device, compute_dtype(model)) if settings.native_kernels else None
    refusals = dict.fromkeys(features.CORE, kernels) | {"cuda_graph": blocked or vendor_refusal(device)}
    return {
        **_heading(model, settings.mode),
        "blocks": {"pack": 0, "stock": 0},
        "graphs": {"captures": 0, "replays": 0},
        "features": {name: _entry(0, off.get(name), refusal) for name, refusal in refusals.items()},
        "notes": [],
    }


def model_refusal(patcher: Patcher) -> Refusal | None:
    """Why a whole run is left to stock, if so."""
    model = network(patcher)
    if family_of(model) is None:
        return Refusal(f"the model is a {type(model).__name__}, not ComfyUI's own Qwen-Image")
    if is_compiled(patcher):
        return Refusal("TorchCompileModel runs this model", "Remove either it or Qwen Speed Mode.")
    return version_refusal()


def _entry(calls: int, off_reason: str | None, refusal: Refusal | None) -> Status:
    if off_reason:
        return {"state": "off", "calls": calls, "reason": off_reason}
    if refusal is None:
        return {"state": "active", "calls": calls}
    return {"state": "fallback", "calls": calls} | features.fallback(refusal)


def _heading(patcher: Patcher, mode: str) -> Status:
    device, model = patcher.load_device, network(patcher)
    family = family_of(model)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return {"schema": SCHEMA, "mode": mode, "model": family.name if family else type(model).__name__, "device": name}
