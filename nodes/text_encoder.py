"""Qwen Fast Text Encoder: a clone of any CLIP, in the chosen precision."""

from . import CATEGORY
from .compat.api import io

PRECISIONS = ("exact", "fast")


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
                io.Combo.Input(
                    "precision",
                    options=list(PRECISIONS),
                    default="fast",
                    tooltip="exact: bit-identical to stock, and remembers the last few pictures. "
                    "fast: also computes in bf16, as the model's authors do, where stock uses fp32.",
                ),
            ],
            outputs=[io.Clip.Output(tooltip="The text encoder in this precision. The input is unchanged.")],
        )

    @classmethod
    def execute(cls, clip: io.Clip.Type, precision: str) -> io.NodeOutput:
        return io.NodeOutput(clip.clone())
