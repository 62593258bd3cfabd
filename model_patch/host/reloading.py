"""Spares a model that is already staged ComfyUI's pass over all of its layers.

Under dynamic VRAM that pass runs before every sampling, and takes 0.1 to 0.3 s for the 20B model. It attaches LoRAs
and uploads the smallest weights anew, so it changes nothing if the same patcher made the last one.
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from .overrides import overriding
from .version import Patcher

_staged: WeakKeyDictionary[Any, tuple[object, ...]] = WeakKeyDictionary()


def _traces(patcher: Patcher) -> tuple[object, ...]:
    """Any clone's load makes new backups, which all clones share, and an unload removes them."""
    return (
        patcher.patches_uuid,
        patcher.model.current_weight_patches_uuid,
        patcher.load_device,
        *patcher.backup.values(),
    )


def _is_staged(patcher: Patcher) -> bool:
    before, now = _staged.get(patcher, ()), _traces(patcher)
    return len(before) == len(now) and all(a is b for a, b in zip(before, now, strict=True))


def _is_news(record: logging.LogRecord) -> bool:
    return "0 patches attached" not in record.getMessage()  # true of the pass, and alarming to anyone with a LoRA


@contextmanager
def loading_once(patcher: Patcher) -> Iterator[None]:
    """ComfyUI's own `load` still runs, with no layers to visit, so its priorities and callbacks stay as they are."""
    load = patcher.load

    def load_what_changed(*args: Any, **kwargs: Any) -> None:
        with ExitStack() as stack:
            if _is_staged(patcher) and not kwargs.get("dirty"):
                stack.enter_context(overriding("_load_list", [(patcher, lambda *args, **kwargs: [])]))
                stack.enter_context(overriding("restore_loaded_backups", [(patcher, lambda: 0)]))
                stack.enter_context(overriding("named_buffers", [(patcher.model, lambda *args, **kwargs: ())]))
                logging.root.addFilter(_is_news)
                stack.callback(logging.root.removeFilter, _is_news)
            _staged.pop(patcher, None)
            load(*args, **kwargs)
        _staged[patcher] = _traces(patcher)

    known = patcher.is_dynamic() and all(hasattr(patcher, name) for name in ("_load_list", "restore_loaded_backups"))
    with overriding("load", [(patcher, load_what_changed)] if known else []):
        yield
