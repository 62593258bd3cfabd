"""Tunes the int8 product once for a card and a Triton version, and keeps the result in ComfyUI's user folder."""

import json
import logging
import os
from contextlib import suppress
from pathlib import Path

import torch

from ...kernels import backend, tuning
from ...kernels.cards import Card
from ...kernels.gemm_8bit import TUNED, Tuned
from ..host.sampling import with_progress
from ..host.user_folder import our_folder
from .plan import Plan

LOG = logging.getLogger(__name__)
FILE = "tuning-1.json"  # a new layout or new tiles take a new number


def tune_for(plan: Plan, device: torch.device) -> None:
    """To be called before a run's first forward. No graph is being captured then, and none is rehearsed in int8."""
    card = plan.policy.card
    if card is None or card in TUNED or len(card.kind.tiles) == 1 or backend.INTERPRETED:
        return
    formats = (decision.input_format for decision in plan.decisions.values() if not decision.few_rows)
    if any(format and format.dtype == torch.int8 for format in formats):
        TUNED[card] = _kept_or_tuned(card, device, plan.policy.dtype)


def _kept_or_tuned(card: Card, device: torch.device, dtype: torch.dtype) -> Tuned:
    file = our_folder() / FILE
    key = f"{torch.cuda.get_device_name(device)}, sm_{card.architecture}, Triton {backend.triton.__version__}"
    if kept := _as_tiles(_read(file).get(key), card):
        return kept
    LOG.info("Qwen Fast: tuning the int8 product for this card. This takes up to 10 s, once.")
    try:
        with torch.cuda.device(device):
            tuned = tuning.tune(device, dtype, with_progress)
    except (backend.KernelError, torch.OutOfMemoryError) as error:
        LOG.info("Qwen Fast: tuning is put off until the next start (%s).", str(error).partition("\n")[0])
        return Tuned(card.kind.tiles[0], card.kind.tiles[0])
    finally:
        torch.cuda.empty_cache()  # the model is about to load
    LOG.info("Qwen Fast: the int8 tile is %s; with a LoRA, %s.", *tuned)
    _write(file, _read(file) | {key: {case: str(tile) for case, tile in tuned._asdict().items()}})
    return tuned


def _as_tiles(entry: object, card: Card) -> Tuned | None:
    """The file can only name tiles of the card's class, so whatever it holds changes no bit."""
    known = {str(tile): tile for tile in card.kind.tiles}
    if not isinstance(entry, dict):
        return None
    names = [str(entry.get(case)) for case in Tuned._fields]
    return Tuned(*(known[name] for name in names)) if known.keys() >= set(names) else None


def _read(file: Path) -> dict[str, object]:
    try:
        entries = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return entries if isinstance(entries, dict) else {}


def _write(file: Path, entries: dict[str, object]) -> None:
    """It is replaced whole, since another ComfyUI may be reading it."""
    draft = file.with_suffix(f".{os.getpid()}.part")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps(entries, indent=2), encoding="utf-8")
        draft.replace(file)
    except OSError as error:
        LOG.warning("Qwen Fast: %s cannot be written (%s), so the next start tunes again.", file, error.strerror)
        with suppress(OSError):
            draft.unlink()
