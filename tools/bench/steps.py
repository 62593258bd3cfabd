"""Works out the sampler's step from the statuses of a run's later prompts, and the least that it could take."""

import statistics
from collections.abc import Sequence

from ...api_workflows.client import Json


def step_figures(prompts: Sequence[Json]) -> Json:
    """The medians over the prompts, and the share of all our block calls that replayed a graph."""
    statuses = [status for prompt in prompts for status in prompt["statuses"] if status.get("steps")]
    if not statuses:
        return {}
    figures = {"ms": statistics.median(status["ms_per_step"] for status in statuses)}
    if calls := sum(status["blocks"]["pack"] for status in statuses):
        figures["replayed"] = sum(status["graphs"]["replays"] for status in statuses) / calls
    copied = (status["streamed_bytes"] / status["steps"] for status in statuses)
    return figures | {"copied_bytes": statistics.median(copied)}


def floor(step: Json, on_whole_card: Json, bandwidth: float | None) -> Json:
    """The larger of compute, which is the step on the whole card, and copy. A part that is unknown is left out."""
    parts = {}
    if on_whole_card:
        parts["compute_ms"] = on_whole_card["ms"]
    if bandwidth and step["copied_bytes"]:
        parts["copy_ms"] = 1e3 * step["copied_bytes"] / bandwidth
    return parts | {"floor_ms": max(parts.values())} if parts else {}
