"""Tunes the int8 product once for a card and a Triton version, and keeps the result in ComfyUI's user folder."""

import json
import logging
import os
from contextlib import suppress
from pathlib import Path

import torch

from ...kernels import backend, tuning
from ...kernels.cards import Card, Tile
from ...kernels.gemm_8bit import TUNED
from ..host.sampling import with_progress
from ..host.user_folder import our_folder
from .plan import Plan

LOG = logging.getLogger(__name__)
FILE = "tuning-1.json"  # a new layout or new tiles take a new number
CASES = {False: "plain", True: "with_lora"}


def tune_for(plan: Plan, device: torch.device, has_loras: bool) -> None:
    """To be called before a run's first forward. No graph is being captured then, and none is warmed up in int8."""
    card = plan.policy.card
    if card is None or len(card.kind.tiles) == 1 or backend.INTERPRETED:
        return
    formats = (decision.input_format for decision in plan.decisions.values() if not decision.few_rows)
    untuned = [lora for lora in sorted({False, has_loras}) if (card, lora) not in TUNED]
    if untuned and any(format and format.dtype == torch.int8 for format in formats):
        for lora in untuned:
            TUNED[card, lora] = _kept_or_tuned(card, lora, device, plan.policy.dtype)


def _kept_or_tuned(card: Card, lora: bool, device: torch.device, dtype: torch.dtype) -> Tile:
    file = our_folder() / FILE
    key = f"{torch.cuda.get_device_name(device)}, sm_{card.architecture}, Triton {backend.triton.__version__}"
    entry = _read(file).get(key)
    kept = entry if isinstance(entry, dict) else {}
    # The file can only name tiles of the card's class, so whatever it holds changes no bit.
    if tile := next((tile for tile in card.kind.tiles if str(tile) == kept.get(CASES[lora])), None):
        return tile
    LOG.info("Qwen Fast: tuning the int8 product for this card. This takes a few seconds, once.")
    try:
        with torch.cuda.device(device):
            tile = tuning.tune(device, dtype, lora, with_progress)
    except (backend.KernelError, torch.OutOfMemoryError) as error:
        LOG.info("Qwen Fast: tuning is put off until the next start (%s).", str(error).partition("\n")[0])
        return card.kind.tiles[0]
    finally:
        torch.cuda.empty_cache()  # the model is about to load
    LOG.info("Qwen Fast: the int8 tile%s is %s.", " with a LoRA" * lora, tile)
    _write(file, _read(file) | {key: kept | {CASES[lora]: str(tile)}})
    return tile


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
