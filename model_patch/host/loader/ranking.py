"""Tells dynamic VRAM what to evict last."""

from collections.abc import Sequence
from weakref import ref

from comfy.patcher_extension import CallbacksMP

from ...settings import KEY
from ..memory import loaded_patchers
from ..pages import Pages
from ..types import Patcher
from .contract import Contract


def prioritize_over_encoders(patchers: Sequence[Patcher], pages: Sequence[Pages]) -> None:
    """Makes the text encoders stream where there is no room, instead of evicting these models and pages.

    Dynamic VRAM evicts whatever was loaded longest ago. But an encoder is read once a prompt, so keeping it saves one
    copy to the card, and evicting blocks for it costs two. This lapses when another model is sampled.
    What the run has held beside them, such as a prefix cache, now ranks below them too.
    """
    device, models, kept = patchers[0].load_device, [ref(p.model) for p in patchers], [ref(one) for one in pages]

    def after_load(*_: object) -> None:
        with Contract().checked():  # without a ranking, the blocks only load again
            sampled = (other.model for other in loaded_patchers(device) if hasattr(other.model, "diffusion_model"))
            if next(sampled, None) is not models[0]():
                return
            for model in models:
                if addresses := getattr(model(), "dynamic_vbars", {}).get(device):
                    addresses.prioritize()
            for one in filter(None, (reference() for reference in kept)):
                one.evict_last()

    after_load()
    for encoder in loaded_patchers(device):
        if getattr(encoder, "is_clip", False) and encoder.is_dynamic():
            encoder.remove_callbacks_with_key(CallbacksMP.ON_LOAD, KEY)
            encoder.add_callback_with_key(CallbacksMP.ON_LOAD, KEY, after_load)
