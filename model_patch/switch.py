"""What the switch does to a MODEL, a CLIP and a VAE as a prompt runs. Any that it is not for comes back as it is."""

import logging
from typing import Any

from ..kernels.backend import Refusal
from . import attach, status
from .families import family_of
from .host import encoders
from .host.patchers import is_patcher, network
from .host.prompt import RunningNode
from .report import records
from .settings import KEY, Settings
from .text_encoder import attach as text_encoder
from .vae import attach as fast_vae

LOG = logging.getLogger(__name__)
NOT_COPIED = Refusal(
    "a node such as a block swap has replaced methods of the model, which the switch's copy would lose",
    "Put Qwen Speed Mode before that node.",
)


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


def switched_vae(vae: Any, mode: str, used_with: list[Any]) -> Any:
    if not all(map(_is_qwen_image, used_with)) or isinstance(vae, fast_vae.FastVae):
        return vae
    return fast_vae.with_precision(vae, _precision(mode))


def report(output: RunningNode) -> None:
    """Files the statuses of the switch's runs that led to an output node. A prompt logs each verdict once."""
    if not (statuses := status.of_switch(output)):
        return
    logged = {_line(each) for earlier in records.switched_in(output.prompt.id).values() for each in earlier}
    records.record_switched(output.prompt.id, output.node, statuses)
    for line in sorted(set(map(_line, statuses)) - logged):
        LOG.info("Qwen Fast: %s", line)


def _line(run: status.Status) -> str:
    return f"mode {run['mode']}, by the setting QwenFast.Mode. {run['summary']} {run.get('advice', '')}".rstrip()


def _is_qwen_image(model: Any) -> bool:
    return is_patcher(model) and family_of(network(model)) is not None


def _precision(mode: str) -> str:
    return "exact" if mode == "exact" else "fast"
