"""What ComfyUI needs around the stand-in network to load and sample it: latent format, config and model class."""

from typing import Any

import comfy.conds
import comfy.latent_formats
import comfy.model_base
import comfy.supported_models_base
import torch

from ...recipe21 import CHANNELS, PIXELS_PER_TOKEN, Recipe21
from .model import QwenImage21Transformer2DModel


class Latents(comfy.latent_formats.LatentFormat):  # type: ignore[misc]
    """Seeded latents are already normal, so the VAE's means and deviations are left out."""

    latent_channels = CHANNELS
    spacial_downscale_ratio = PIXELS_PER_TOKEN


class QwenImage21(comfy.model_base.QwenImage):  # type: ignore[misc]
    def __init__(self, model_config: "Config", device: torch.device | None = None) -> None:
        super().__init__(model_config, device=device, unet_model=QwenImage21Transformer2DModel)

    @property
    def current_patcher(self) -> Any:
        return self.diffusion_model.current_patcher

    @current_patcher.setter
    def current_patcher(self, patcher: Any) -> None:
        """ComfyUI sets a patcher when a run starts and None when it ends. Hook LoRAs rule a prefix cache out."""
        if "diffusion_model" in self._modules:
            self.diffusion_model.current_patcher = patcher
            self.diffusion_model.reset_prefix_cache(patcher is not None and not patcher.hook_patches)

    def extra_conds(self, **kwargs: Any) -> Any:
        slots = kwargs.get("image_slots")
        return super().extra_conds(**kwargs) | (
            {} if slots is None else {"image_slots": comfy.conds.CONDConstant(slots)}
        )


class Config(comfy.supported_models_base.BASE):  # type: ignore[misc]
    latent_format = Latents
    memory_usage_factor = 6.0
    supported_inference_dtypes = (torch.bfloat16, torch.float32)

    def __init__(self, recipe: Recipe21, compute_dtype: torch.dtype | None) -> None:
        self.recipe, self.compute_dtype = recipe, compute_dtype
        self.sampling_settings = {"multiplier": 1.0, "shift": 0.69}
        self.unet_extra_config = {
            "num_layers": recipe.blocks,
            "num_attention_heads": recipe.heads,
            "context_in_dim": recipe.context_dim,
            "fused_mlp": recipe.fused_mlp,
        }
        super().__init__({"image_model": "qwen_image21"})

    def set_inference_dtype(self, dtype: torch.dtype, manual_cast_dtype: torch.dtype | None, **more: Any) -> None:
        """The loader's own choice stands unless a compute dtype was asked for."""
        if self.compute_dtype is not None:
            as_stored = dtype == self.compute_dtype and self.quant_config is None
            manual_cast_dtype = None if as_stored else self.compute_dtype
        super().set_inference_dtype(dtype, manual_cast_dtype, **more)

    def get_model(self, state_dict: object, prefix: str = "", device: torch.device | None = None) -> QwenImage21:
        return QwenImage21(self, device)
