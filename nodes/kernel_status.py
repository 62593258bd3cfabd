"""Qwen Kernel Status: whether a run was sped up, what fell back, and why."""

import uuid

from comfy_api.latest import io

from . import CATEGORY, report


class QwenKernelStatus(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QwenKernelStatus",
            display_name="Qwen Kernel Status",
            category=CATEGORY,
            description="Reports whether a run was sped up, what fell back, and how to fix that.",
            search_aliases=["qwen status", "kernel report", "diagnostics", "fallback", "triton", "cuda graphs"],
            inputs=[
                io.Model.Input(
                    "model",
                    optional=True,
                    tooltip="The model to report on, if after is not connected. Runs of all its clones count.",
                ),
                io.MultiType.Input(
                    "after",
                    [io.Latent, io.Image],
                    optional=True,
                    tooltip="Connect a sampler's latent, or the image decoded from it, to report on the run that "
                    "made it. Without it, the report is of the previous run, or a forecast if there was none.",
                ),
            ],
            outputs=[io.String.Output(display_name="report", tooltip="The status, as text.")],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **_inputs: object) -> str:
        """Never the same twice, so never cached. The usual NaN would make the prompt in /history invalid JSON."""
        return uuid.uuid4().hex

    @classmethod
    def execute(cls, model: io.Model.Type = None, after: object | None = None) -> io.NodeOutput:
        if model is None and after is None:
            raise ValueError("Qwen Kernel Status has nothing to report on. Connect a latent or an image to after.")
        status = report.of_model(model) if after is None else report.of_latent(model, "after")
        text = report.as_text(status)
        return io.NodeOutput(text, ui={report.UI_KEY: [status], "text": [text]})
