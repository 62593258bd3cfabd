"""Qwen Fast Loader: Load Diffusion Model for Qwen-Image, with Diffusers folders, in mode `fast`."""

from pathlib import Path

import folder_paths
import nodes
from comfy_api.latest import io

from ..model_patch.settings import Settings
from . import CATEGORY, modes


class QwenFastLoader(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QwenFastLoader",
            display_name="Qwen Fast Loader",
            category=CATEGORY,
            description="Loads a Qwen-Image model from one file or a Diffusers transformer folder, in mode fast.",
            search_aliases=["qwen loader", "load qwen image", "load diffusion model", "unet loader", "diffusers"],
            inputs=[
                io.Combo.Input(
                    "unet_name",
                    options=folder_paths.get_filename_list("diffusion_models"),
                    tooltip="A Qwen-Image file in models/diffusion_models. "
                    "For a Diffusers transformer folder, choose any shard: the whole set is loaded.",
                ),
                io.Combo.Input(
                    "weight_dtype",
                    options=["default", "fp8_e4m3fn", "fp8_e4m3fn_fast", "fp8_e5m2"],
                    advanced=True,
                    tooltip="How the weights are stored, as in Load Diffusion Model. "
                    "The fp8 choices halve the memory of a bf16 file, at some cost in precision.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="The model, in mode fast. Qwen Speed Mode changes the mode.")],
        )

    @classmethod
    def fingerprint_inputs(cls, unet_name: str | None = None, **_: object) -> int:
        """A config.json that is added or changed loads the model anew. ComfyUI leaves out a name that is linked."""
        path = unet_name and folder_paths.get_full_path("diffusion_models", unet_name)
        if path and (config := Path(path).with_name("config.json")).is_file():
            return config.stat().st_mtime_ns
        return 0

    @classmethod
    def execute(cls, unet_name: str, weight_dtype: str) -> io.NodeOutput:
        from ..model_patch.support import loader_failure

        if loader_failure():
            (model,) = nodes.UNETLoader().load_unet(unet_name, weight_dtype)
        else:
            from ..model_patch import loading

            path = folder_paths.get_full_path_or_raise("diffusion_models", unet_name)
            try:
                model = loading.load_model(path, weight_dtype)
            except loading.CheckpointError as error:
                # The editor puts a class's module, which for ours is the pack's whole path, twice above the message.
                raise ValueError(str(error)) from error
        return io.NodeOutput(modes.with_settings(model, Settings()))
