"""Qwen Fast Text Encoder: a clone of any CLIP, in the chosen precision."""

import logging

from comfy_api.latest import io

from . import CATEGORY
from .precision import check_precision, precision_input

LOG = logging.getLogger(__name__)


class QwenFastTextEncoder(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QwenFastTextEncoder",
            display_name="Qwen Fast Text Encoder",
            category=CATEGORY,
            description="Speeds up Qwen-Image's text encoder for the stock encode nodes. The last one in a chain wins.",
            search_aliases=["qwen clip", "fast clip", "text encoder", "qwen2.5-vl", "faster prompt"],
            inputs=[
                io.Clip.Input("clip", tooltip="A text encoder from any loader, before or after LoRA nodes."),
                precision_input(
                    tooltip="Choose fast for everyday use: it computes in bf16, as the model's authors do, so details "
                    "can move. For stock's very picture, choose exact here too. Both remember the last few pictures.",
                ),
            ],
            outputs=[io.Clip.Output(tooltip="The text encoder in this precision. The input is unchanged.")],
        )

    @classmethod
    def execute(cls, clip: io.Clip.Type, precision: str = "fast") -> io.NodeOutput:
        check_precision(precision)
        if clip is None:
            raise ValueError("Qwen Fast Text Encoder got no CLIP. The checkpoint may hold no text encoder.")
        try:
            from ..model_patch.text_encoder.attach import with_precision

            return io.NodeOutput(with_precision(clip, precision))
        except Exception as error:  # A newer ComfyUI, or another pack's CLIP, can still encode as it is.
            LOG.warning("Qwen Fast: the text encoder is left as it is (%s: %s).", type(error).__name__, error)
            return io.NodeOutput(clip)
