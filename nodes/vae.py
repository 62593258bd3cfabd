"""Qwen Fast VAE: a copy of a VAE, in the chosen precision."""

import logging

from comfy_api.latest import io

from . import CATEGORY
from .precision import check_precision, precision_input

LOG = logging.getLogger(__name__)


class QwenFastVAE(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QwenFastVAE",
            display_name="Qwen Fast VAE",
            category=CATEGORY,
            description="Speeds up Qwen-Image's VAE, in less VRAM, for any node. The last one in a chain wins.",
            search_aliases=["qwen vae", "fast vae", "faster decode", "faster encode", "vae memory"],
            inputs=[
                io.Vae.Input("vae", tooltip="A VAE from any loader. One of another model is passed on as it is."),
                precision_input(
                    tooltip="Choose fast for everyday use: it is sooner done, in less VRAM, and rounds differently. "
                    "For stock's very picture, choose exact here too. Neither encodes the same picture twice.",
                ),
            ],
            outputs=[io.Vae.Output(tooltip="The VAE in this precision. The input is unchanged.")],
        )

    @classmethod
    def execute(cls, vae: io.Vae.Type, precision: str = "fast") -> io.NodeOutput:
        check_precision(precision)
        if vae is None:
            raise ValueError("Qwen Fast VAE got no VAE. The checkpoint may hold none.")
        try:
            from ..model_patch.vae.attach import with_precision

            return io.NodeOutput(with_precision(vae, precision))
        except Exception as error:  # In a newer ComfyUI, the VAE still works as it is.
            LOG.warning("Qwen Fast: the VAE is left as it is (%s: %s).", type(error).__name__, error)
            return io.NodeOutput(vae)
