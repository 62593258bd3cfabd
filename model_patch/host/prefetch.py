"""ComfyUI's prefetching of streamed weights, and the recorder of allocations that newer versions keep beside it."""

import importlib
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from ...kernels.backend import Refusal
from . import overrides
from .residency import WeightSource
from .types import BaseModel, Options
from .version import UPDATE_BOTH

try:
    _host: Any = importlib.import_module("comfy.model_prefetch")
except ImportError:
    _host = None


def recorder_refusal() -> Refusal | None:
    if hasattr(_host, "malloc_graph_begin") and not hasattr(_host, "pause_malloc_graph"):
        return Refusal("this ComfyUI records allocations, and has no way to pause that", UPDATE_BOTH)
    return None


@contextmanager
def malloc_graph_paused() -> Iterator[None]:
    """The memory compiler hands a recorded block's memory out again, while our buffers and graphs outlive the block.

    Its pause is a flag, which the end of any pause inside would clear: ours, ComfyUI's or comfy-kitchen's. So they
    find nothing to pause.
    """
    graph = getattr(_host, "MALLOC_GRAPHS", {}).get(threading.get_ident())
    with getattr(_host, "pause_malloc_graph", nullcontext)(), overrides.recorder_hidden(graph):
        yield


@contextmanager
def prefetched(sources: Sequence[WeightSource], device: torch.device, options: Options) -> Iterator[None]:
    """The layers go to the card together, while it is still busy with earlier work.

    Fetch each at most once inside, since ComfyUI adds a LoRA in place at every fetch. Stream no other layer
    meanwhile, since that would reuse the buffer.
    """
    queue = None
    if sources and _host is not None and options.get("prefetch_dynamic_vbars"):
        group = nn.ModuleList(source.layer for source in sources)
        queue = _host.make_prefetch_queue([group], device, options)
    if queue is None:
        yield
        return
    try:
        _host.prefetch_queue_pop(queue, device, group)
    except BaseException:
        # ComfyUI lists a group for cleaning only once all of it is under way.
        queue[:] = [(None, (group, list(group.modules()))), None]
        torch.cuda.synchronize(device)
        raise
    else:
        yield
    finally:
        _host.prefetch_queue_pop(queue, device, None)


def undo_partial_fetches(network: BaseModel | nn.Module) -> None:
    """Undoes the fetches that an error has left half done.

    ComfyUI would take such a layer for prefetched from then on, and read whatever lies where its weight was to go.
    """
    for layer in (layer for layer in network.modules() if "_prefetch" in vars(layer)):
        attributes = vars(layer)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # its copy may be under way
        for patch in filter(None, (attributes.get(f"{part}_lowvram_function") for part in ("weight", "bias"))):
            patch.clear_prepared()
        if attributes.pop("_prefetch")["signature"] is not None:
            pages, *place = attributes["_v"]
            pages.unpin(*place)
        attributes["_v_signature"] = None  # it is set before a LoRA is baked in


@contextmanager
def fetches_undone_on_error(network: BaseModel | nn.Module) -> Iterator[None]:
    try:
        yield
    except BaseException:
        undo_partial_fetches(network)
        raise
