"""The status as the nodes emit it: labelled with its source, and as text."""

from collections.abc import Iterator
from typing import Any

from . import fallback

Status = dict[str, Any]

UI_KEY = "qwen_fast"

_SOURCES = {
    "previous run": "This is the model's previous run. Connect `after` to report on a sampler's.",
    "forecast": "This is a forecast: no run of this model is on record.",
}


def of_model(model: Any) -> Status:
    if on_stock := _fallback_status(model, "forecast"):
        return on_stock
    from ..model_patch import status

    return status.of_model(model)


def of_latent(model: Any, latent_input: str) -> Status:
    if on_stock := _fallback_status(model, "this run"):
        return on_stock
    from ..model_patch import status

    return status.of_latent(model, latent_input)


def of_sampler(model: Any, sampled: bool) -> Status:
    if on_stock := _fallback_status(model, "this run"):
        return on_stock
    from ..model_patch import status

    return status.of_sampler(model, sampled)


def as_text(status: Status) -> str:
    measured = "steps" in status
    lines = [
        f"Qwen Fast: {status['summary']} {status.get('advice', '')}".rstrip(),
        *([_SOURCES[status["source"]]] if status["source"] in _SOURCES else ()),
        f"Mode {status['mode']}, {status['model']} on {status['device']}",
        *(_counter_lines(status) if measured else ()),
        "",
        *_feature_lines(status),
        *(f"Note: {note}" for note in status["notes"]),
    ]
    return "\n".join(lines)


def _fallback_status(model: Any, source: str) -> Status | None:
    """The status in a ComfyUI where the fast path does not import."""
    from ..model_patch.support import FIX, import_failure

    reason = import_failure()
    return fallback.status(model, reason, FIX) | {"source": source} if reason else None


def _counter_lines(status: Status) -> Iterator[str]:
    if status["steps"]:
        yield f"Steps: {status['steps']} in {status['seconds']:.2f} s, {status['ms_per_step']:.1f} ms each"
    if "block_speedup" in status:
        yield f"Speed of a block: {status['block_speedup']:.2f} times stock's"
    yield f"Block calls: {status['blocks']['pack']} Qwen Fast, {status['blocks']['stock']} stock"
    yield f"CUDA graphs: {status['graphs']['captures']} captured, {status['graphs']['replays']} replayed"


def _feature_lines(status: Status) -> Iterator[str]:
    names = {key: f"{label} [{key}]" for key, label in status["labels"].items()}
    width = max(map(len, names.values()), default=0)
    for key, feature in status["features"].items():
        calls = f"{feature['calls']} calls" if feature.get("calls") else ""
        yield f"{names[key]:<{width}}  {feature['state']:<8}  {calls}".rstrip()
        for part in ("reason", "fix"):
            if feature.get(part):
                yield f"    {part}: {feature[part]}"
