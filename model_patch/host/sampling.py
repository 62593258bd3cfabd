"""Where we join ComfyUI's sampling, and how a run is cancelled."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import comfy.model_management
import comfy.utils
from comfy.patcher_extension import CallbacksMP, WrappersMP

from ...kernels.backend import is_out_of_memory
from ..settings import KEY
from .types import Executor, Guider, Patcher

Item = TypeVar("Item")
CALLBACK = 3  # its place among the arguments of a sampler's `sample`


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


def after_each_step(guider: Guider, on_step: Callable[[], None]) -> None:
    """For this run only. It joins in at the sampler itself, since a wrapper further out may replace the callback."""

    def sample(executor: Executor[object], *args: Any, **kwargs: Any) -> Any:
        if len(args) <= CALLBACK or not callable(args[CALLBACK]):
            return executor(*args, **kwargs)

        def callback(*step: Any, **named: Any) -> Any:
            on_step()
            return args[CALLBACK](*step, **named)

        return executor(*args[:CALLBACK], callback, *args[CALLBACK + 1 :], **kwargs)

    _wrap_innermost(guider, WrappersMP.SAMPLER_SAMPLE, sample)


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


def must_propagate(error: Exception) -> bool:
    """ComfyUI has its own answers to these, and a fallback would hide them."""
    return is_out_of_memory(error) or is_cancel(error)
