"""The status as the nodes emit it: labelled with its source, and as text."""

from collections.abc import Iterator
from typing import Any

from .compat import stock

Status = dict[str, Any]

UI_KEY = "qwen_fast"

# A cached sampler does not run again, so even "this run" can only promise the model's latest run.
_HEADINGS = {
    "this run": "latest run of this model",
    "previous run": "previous run of this model (connect `after` to wait for a sampler)",
    "forecast": "forecast (no run of this model is on record)",
}


def current_status(model: Any, just_ran: bool) -> Status:
    """The last run of any clone of `model`, or a forecast if there was none, with `source` saying which."""
    from ..model_patch.support import FIX, import_failure

    if reason := import_failure():
        return {**stock.status(model, reason, FIX), "source": "this run" if just_ran else "forecast"}
    from ..model_patch import status

    last = status.last_status(model)
    if last is None:
        return {**status.forecast(model), "source": "forecast"}
    return {**last, "source": "this run" if just_ran else "previous run"}


def as_text(status: Status) -> str:
    measured = status["source"] != "forecast"
    lines = [
        f"Qwen Fast: {_HEADINGS[status['source']]}",
        f"Mode {status['mode']}, {status['model']} on {status['device']}",
        *(_counter_lines(status) if measured else ()),
        "",
        *_feature_lines(status["features"], measured),
        *(f"Note: {note}" for note in status.get("notes", ())),
    ]
    return "\n".join(lines)


def _counter_lines(status: Status) -> Iterator[str]:
    if status.get("steps"):
        yield f"Steps: {status['steps']} in {status['seconds']:.2f} s, {status['ms_per_step']:.1f} ms each"
    yield f"Block calls: {status['blocks']['pack']} Qwen Fast, {status['blocks']['stock']} stock"
    yield f"CUDA graphs: {status['graphs']['captures']} captured, {status['graphs']['replays']} replayed"


def _feature_lines(features: dict[str, Status], measured: bool) -> Iterator[str]:
    width = max(map(len, features), default=0)
    for name, feature in features.items():
        calls = f"{feature['calls']} calls" if measured and feature.get("calls") else ""
        yield f"{name:<{width}}  {feature['state']:<8}  {calls}".rstrip()
        for key in ("reason", "fix"):
            if feature.get(key):
                yield f"    {key}: {feature[key]}"
