"""What the switch does to a MODEL, a CLIP and a VAE as a prompt runs. Any that it is not for comes back as it is."""

import logging
from typing import Any

from ..kernels.backend import Refusal
from . import attach, status
from .families import family_of
from .host import encoders
from .host.patchers import is_patcher, network
from .host.prompt import caller
from .report import records
from .report.recent import Recent
from .settings import KEY, Settings
from .text_encoder import attach as text_encoder
from .vae import attach as fast_vae

LOG = logging.getLogger(__name__)
NOT_COPIED = Refusal(
    "a node such as a block swap has replaced methods of the model, which the switch's copy would lose",
    "Put Qwen Speed Mode before that node.",
)

_logged = Recent[tuple[str, str], bool]()  # by prompt and line


def switched_model(model: Any, mode: str) -> Any:
    if not _is_qwen_image(model) or model.get_attachment(KEY) is not None:
        return model
    try:
        return attach.with_settings(model, Settings(mode))
    except attach.LostOverrideError:
        records.record_refusal(status.of_refusal(model, mode, NOT_COPIED))
        return model


def switched_clip(clip: Any, mode: str) -> Any:
    if not encoders.is_for_qwen_image(clip) or KEY in clip.patcher.injections:
        return clip
    return text_encoder.with_precision(clip, _precision(mode))


def switched_vae(vae: Any, mode: str, used_with: Any) -> Any:
    if not _is_qwen_image(used_with) or isinstance(vae, fast_vae.FastVae):
        return vae
    return fast_vae.with_precision(vae, _precision(mode))


def report() -> list[status.Status]:
    """The statuses of the switch's runs that lead to the running node. A prompt logs each verdict once."""
    if (here := caller()) is None:
        return []
    statuses = status.of_switch(here)
    for each in statuses:
        line = f"mode {each['mode']}, by the setting QwenFast.Mode. {each['summary']} {each.get('advice', '')}".rstrip()
        if not _logged.get((here.prompt.id, line)):
            _logged.put((here.prompt.id, line), True)
            LOG.info("Qwen Fast: %s", line)
    return statuses


def _is_qwen_image(model: Any) -> bool:
    return is_patcher(model) and family_of(network(model)) is not None


def _precision(mode: str) -> str:
    return "exact" if mode == "exact" else "fast"
