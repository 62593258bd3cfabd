"""Where we join ComfyUI's sampling, and how a run is cancelled."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import comfy.model_management
import comfy.utils
from comfy.patcher_extension import CallbacksMP, WrappersMP

from ..settings import KEY
from .types import Guider, Patcher

Item = TypeVar("Item")


def wrap_sampling(patcher: Patcher, wrapper: Callable[..., Any]) -> None:
    """`wrapper` encloses a whole run, the loading of the model included. It replaces any earlier one of ours."""
    patcher.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, KEY)
    patcher.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, wrapper)


def on_detach(patcher: Patcher, callback: Callable[[Patcher, bool], None]) -> None:
    patcher.remove_callbacks_with_key(CallbacksMP.ON_DETACH, KEY)
    patcher.add_callback_with_key(CallbacksMP.ON_DETACH, KEY, callback)


def is_compiled(patcher: Patcher) -> bool:
    return "torch_compile_kwargs" in patcher.model_options


def wrap_forward(guider: Guider, wrapper: Callable[..., Any]) -> None:
    """For this run only. The last wrapper is the innermost, so ours sits under others such as EasyCache's.

    TorchCompileModel would trace a wrapper inside the network, so there ours goes around it.
    """
    place = WrappersMP.APPLY_MODEL if is_compiled(guider.model_patcher) else WrappersMP.DIFFUSION_MODEL
    _wrap_innermost(guider, place, wrapper)


@contextmanager
def loading_wrapped(guider: Guider, wrapper: Callable[..., Any]) -> Iterator[None]:
    """`wrapper` gets the MODEL that ComfyUI is about to load, whatever other wrappers have made of it."""
    _wrap_innermost(guider, WrappersMP.PREPARE_SAMPLING, wrapper)
    try:
        yield
    finally:
        guider.model_options["transformer_options"]["wrappers"][WrappersMP.PREPARE_SAMPLING].pop(KEY, None)


def _wrap_innermost(guider: Guider, place: str, wrapper: Callable[..., Any]) -> None:
    wrappers = guider.model_options["transformer_options"].setdefault("wrappers", {})
    wrappers[place] = {**wrappers.get(place, {}), KEY: [wrapper]}


def stop_if_cancelled() -> None:
    """ComfyUI's layers look for a cancel at each call, so code that runs past them has to look itself."""
    comfy.model_management.throw_exception_if_processing_interrupted()


def with_progress(items: Collection[Item]) -> Iterator[Item]:
    """Moves the running node's progress bar, and stops at a cancel."""
    bar = comfy.utils.ProgressBar(len(items))
    for item in items:
        stop_if_cancelled()
        yield item
        bar.update(1)


def is_cancel(error: BaseException) -> bool:
    return isinstance(error, comfy.model_management.InterruptProcessingException)
