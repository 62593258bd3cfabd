"""The status's row for the VAE.

A VAE runs in other nodes than the sampler, and those may be cached. So its counts are kept under the signature of the
node that called it, and a status sums up those of the nodes that lead to it.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...kernels.backend import Refusal
from .. import totals
from ..host.prompt import RunningNode, running_node
from . import features
from .counters import Report, Tally
from .log import warn_once
from .lru_cache import LruCache

DECODED, ENCODED, REMEMBERED = COUNTERS = "decoded", "encoded", "remembered"
STOCK = "stock"  # a call on stock's network; without a refusal, precision exact asked for that
NOTHING_TO_SAVE = "precision exact runs stock's layers, and no picture came a second time"

_tallies = LruCache[str, tuple[str, Tally]]()  # by signature, with the prompt's id


@contextmanager
def counting() -> Iterator[Report]:
    """For one call of a VAE. A node's calls add up, and replace those that it made in an earlier prompt."""
    report = Report(on_fallback=_log_once)
    yield report
    if any(refusal for _, refusal in report.tally):
        totals.count_fallback("vae")
    if here := running_node():
        signature = here.prompt.signature(here.node)
        prompt_id, earlier = _tallies.get(signature) or (None, Counter())
        total = report.tally + (earlier if prompt_id == here.prompt.id else Counter())
        _tallies.put(signature, (here.prompt.id, total))


def _log_once(_: str, refusal: Refusal) -> None:
    warn_once(f"VAE: {refusal.reason}", f"the VAE fell back: {refusal.reason}. {refusal.fix or ''}")


def upstream_row(here: RunningNode | None = None) -> dict[str, Any] | None:
    """For that node, or the running one. None if no Qwen Fast VAE had a part in its inputs."""
    here, total = here or running_node(), Tally()
    for signature in sorted(set(map(here.prompt.signature, here.prompt.used_by([here.node]))) if here else ()):
        if found := _tallies.get(signature):
            total += found[1]
    return row(total) if total else None


def row(tally: Tally) -> dict[str, Any]:
    """`calls` counts the pictures and tiles that ran on the fast path, and the encodings that were remembered."""
    counts = {name: tally[name, None] for name in COUNTERS}
    entry: dict[str, Any] = {"state": "active", "calls": sum(counts.values())} | counts
    if refusal := next((refusal for _, refusal in tally if refusal), None):
        return entry | features.fallback(refusal)
    return entry if entry["calls"] else entry | {"state": "off", "reason": NOTHING_TO_SAVE}
