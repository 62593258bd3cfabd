"""What the nodes do where a newer ComfyUI keeps the fast path from importing: they run stock, and say why."""

from typing import Any

from ..model_patch.settings import KEY, Settings


def with_settings(model: Any, settings: Settings, reason: str, fix: str) -> Any:
    """A clone that only remembers the mode, for the status. No later hook can stop a strict run, so this does."""
    if settings.strict and settings.mode != "off":
        raise RuntimeError(f"{reason}. {fix} Qwen Fast is strict, so it stopped. With strict off, stock would run.")
    clone = model.clone()
    clone.model_options[KEY] = settings
    return clone


def status(model: Any, reason: str, fix: str) -> dict[str, Any]:
    from ..model_patch.report import features, verdict

    settings = model.model_options.get(KEY, Settings()) if model else Settings()
    off = features.left_out(settings)
    feature = {"state": "fallback", "calls": 0, "reason": reason, "fix": fix}
    status = {
        "schema": 1,
        "mode": settings.mode,
        "model": type(model.model).__name__ if model else "unknown",
        "device": model.load_device.type if model else "unknown",
        "blocks": {"pack": 0, "stock": 0},
        "graphs": {"captures": 0, "replays": 0},
        "features": {
            name: {"state": "off", "calls": 0, "reason": off[name]} if name in off else dict(feature)
            for name in features.CORE
        },
        "labels": features.labels(features.CORE),
        "notes": ["Stock ComfyUI runs the whole model, and its blocks are not counted."],
    }
    return status | verdict.of_run(status).as_status()
