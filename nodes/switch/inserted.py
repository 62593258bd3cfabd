"""The nodes that the switch inserts. They meet every model, so each passes on what it does not know, as it is."""

import logging
from typing import Any

from comfy_api.latest import io

from ...model_patch.settings import MODES
from .. import CATEGORY
from ..report import UI_KEY

LOG = logging.getLogger(__name__)


def _schema(part: str, inputs: list[io.Input], output: io.Output, **flags: bool) -> io.Schema:
    return io.Schema(
        node_id=f"QwenFastSwitch{part}",
        display_name=f"Qwen Fast Switch ({part})",
        category=CATEGORY,
        description="The setting QwenFast.Mode puts this node into prompts. In a workflow, it does nothing.",
        inputs=inputs,
        outputs=[output],
        is_dev_only=True,  # keeps it out of the menus and the search
        **flags,
    )


def _mode() -> io.Input:
    return io.Combo.Input("mode", options=list(MODES))


def _switched(part: str, value: Any, *args: Any) -> io.NodeOutput:
    """Nobody wired this node in, so nothing that goes wrong in it may stop their prompt."""
    try:
        from ...model_patch import switch

        return io.NodeOutput(getattr(switch, f"switched_{part}")(value, *args))
    except Exception as error:
        LOG.warning("Qwen Fast: the switch leaves the %s as it is (%s: %s).", part, type(error).__name__, error)
        return io.NodeOutput(value)


class QwenFastSwitchModel(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return _schema("Model", [io.Model.Input("model"), _mode()], io.Model.Output())

    @classmethod
    def execute(cls, model: Any, mode: str) -> io.NodeOutput:
        return _switched("model", model, mode)


class QwenFastSwitchClip(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return _schema("Clip", [io.Clip.Input("clip"), _mode()], io.Clip.Output())

    @classmethod
    def execute(cls, clip: Any, mode: str) -> io.NodeOutput:
        return _switched("clip", clip, mode)


class QwenFastSwitchVae(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return _schema("Vae", [io.Vae.Input("vae"), _mode(), io.AnyType.Input("used_with")], io.Vae.Output())

    @classmethod
    def execute(cls, vae: Any, mode: str, used_with: Any) -> io.NodeOutput:
        return _switched("vae", vae, mode, used_with)


class QwenFastSwitchReport(io.ComfyNode):  # type: ignore[misc]
    """It is no output node, which would run branches that the prompt leaves out, and make an invalid prompt valid."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return _schema("Report", [io.AnyType.Input("result")], io.AnyType.Output(), has_intermediate_output=True)

    @classmethod
    def execute(cls, result: Any) -> io.NodeOutput:
        from ...model_patch.support import import_failure

        if import_failure():
            return io.NodeOutput(result)
        from ...model_patch import switch

        statuses = switch.report()
        return io.NodeOutput(result, ui={UI_KEY: statuses} if statuses else None)


NODES = [QwenFastSwitchModel, QwenFastSwitchClip, QwenFastSwitchVae, QwenFastSwitchReport]
