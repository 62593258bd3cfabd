"""Seeded stand-ins for Qwen-Image's files. They give true speed and arithmetic, and pictures of noise."""

from ..recipe import ATTENTION, FORMATS, MLP, MODULATION, PROFILES, TEXT_QKV, Recipe
from .conditioning import seeded_conditioning, seeded_latent
from .formats import seeded_state_dict, write_model_file
from .lora import STYLES, seeded_lora, write_lora_file
from .model import seeded_model
from .vae import write_vae_file

__all__ = [
    "ATTENTION",
    "FORMATS",
    "MLP",
    "MODULATION",
    "PROFILES",
    "STYLES",
    "TEXT_QKV",
    "Recipe",
    "seeded_conditioning",
    "seeded_latent",
    "seeded_lora",
    "seeded_model",
    "seeded_state_dict",
    "write_lora_file",
    "write_model_file",
    "write_vae_file",
]
