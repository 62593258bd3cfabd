"""The nodes that the switch inserts. They meet every model, so each passes on what it does not know, as it is."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from comfy_api.latest import io

from ...model_patch.settings import MODES
from .. import CATEGORY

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


def _switched(part: str, value: Any, *args: Any) -> Any:
    """Nobody wired this node in, so nothing that goes wrong in it may stop their prompt."""
    _watch_prompt()  # --cache-none asks for no fingerprints
    try:
        from ...model_patch import switch

        return getattr(switch, f"switched_{part}")(value, *args)
    except Exception as error:
        LOG.warning("Qwen Fast: the switch leaves the %s as it is (%s: %s).", part, type(error).__name__, error)
        return value


def _watch_prompt() -> None:
    with _logging_errors():
        from ...model_patch.host import progress
        from .rewrite import without_switch

        progress.hook_prompt(without_switch, _report)


def _report(output: Any) -> None:
    with _logging_errors():
        from ...model_patch import switch

        switch.report(output)


@contextmanager
def _logging_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        LOG.warning("Qwen Fast: the switch cannot report on this prompt (%s: %s).", type(error).__name__, error)


class _Inserted(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def fingerprint_inputs(cls, **_inputs: object) -> bool:
        """ComfyUI asks as each prompt starts, also if this node turns out to be cached."""
        _watch_prompt()
        return False


class QwenFastSwitchModel(_Inserted):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return _schema("Model", [io.Model.Input("model"), _mode()], io.Model.Output())

    @classmethod
    def execute(cls, model: Any, mode: str) -> io.NodeOutput:
        return io.NodeOutput(_switched("model", model, mode))


class QwenFastSwitchClip(_Inserted):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return _schema("Clip", [io.Clip.Input("clip"), _mode()], io.Clip.Output())

    @classmethod
    def execute(cls, clip: Any, mode: str) -> io.NodeOutput:
        return io.NodeOutput(_switched("clip", clip, mode))


class QwenFastSwitchVae(_Inserted):
    """It takes whole lists, or a list of models would make a list of one VAE, and repeat the nodes behind it."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [io.Vae.Input("vae"), _mode(), io.AnyType.Input("used_with")]
        return _schema("Vae", inputs, io.Vae.Output(is_output_list=True), is_input_list=True)

    @classmethod
    def execute(cls, vae: list[Any], mode: list[str], used_with: list[Any]) -> io.NodeOutput:
        return io.NodeOutput([_switched("vae", each, mode[0], used_with) for each in vae])


NODES = [QwenFastSwitchModel, QwenFastSwitchClip, QwenFastSwitchVae]
