"""A custom node file for a test server: ComfyUI's loaders give narrow seeded models, whatever file a prompt names.

So official templates run as they are. Pictures are scaled to a sixteenth of what nodes ask for.
"""

import functools
import runpy
import sys
import zlib
from pathlib import Path

import comfy.sd
import comfy.utils
import nodes
import torch
from comfy_execution.graph_utils import GraphBuilder

SUPPORT = Path(__file__).resolve().parent
runpy.run_path(str(SUPPORT.parents[1] / "tools" / "checkout.py"))["register"]()
sys.path.append(str(SUPPORT))

import encoders  # noqa: E402
import sampling  # noqa: E402
import stock_nodes  # noqa: E402

from qwen_fast.tools.seeded import seeded_conditioning, seeded_model  # noqa: E402
from qwen_fast.tools.seeded.vae import vae_weights, vae_weights21  # noqa: E402

CONTEXT = encoders.NARROW.config["hidden_size"]
MAPS = ["albedo", "depth", "normals"]
DTYPE = None if sampling.NATIVE else torch.float32
stock_nodes.CONTEXT = CONTEXT


def replaces(name):
    """Keeps the node's inputs and outputs."""

    def register(load):
        stock = nodes.NODE_CLASS_MAPPINGS[name]
        members = {name: getattr(stock, name) for name in ("INPUT_TYPES", "RETURN_TYPES", "CATEGORY")}
        members |= {"FUNCTION": "load", "load": staticmethod(load), "VALIDATE_INPUTS": lambda **_: True}
        nodes.NODE_CLASS_MAPPINGS[name] = type(name, (), members)

    return register


def subclass(value):
    """As ComfyUI builds the models and encoders that are based on Qwen-Image's."""
    return type("Relative", (type(value),), {})


@replaces("UNETLoader")
def model(unet_name, **_):
    if "2.1" in unet_name:
        from models21 import seeded_model21

        return (seeded_model21(1, context_dim=CONTEXT),)
    options = {"layered": True} if "layered" in unet_name else {}
    options |= {"default_ref_method": "index_timestep_zero"} if "2511" in unet_name else {}
    is_lotus = "lotus" in unet_name  # one template estimates depth with it
    context = 1024 if is_lotus else CONTEXT
    seed = zlib.crc32(unet_name.encode()) % 100
    patcher = seeded_model(1, sampling.HEADS, context_dim=context, dtype=DTYPE, seed=seed, **options)
    if is_lotus or unet_name == "another family":
        network = patcher.model.diffusion_model
        network.__class__ = subclass(network)
    return (patcher,)


@replaces("CLIPLoader")
@functools.cache
def clip(clip_name, type, **_):
    if "qwen3vl" in clip_name:
        from comfy.text_encoders import qwen_image21

        return (encoders.clip3(family=qwen_image21),)
    loaded = encoders.clip()
    if type != "qwen_image":
        loaded.cond_stage_model.__class__ = subclass(loaded.cond_stage_model)
    return (loaded,)


@replaces("VAELoader")
@functools.cache
def vae(vae_name):
    weights = vae_weights21(16) if "2.1" in vae_name else vae_weights(16, channels=4 if "layered" in vae_name else 3)
    return (comfy.sd.VAE(weights),)


@replaces("LoraLoaderModelOnly")
def lora(model, lora_name, strength_model):
    return nodes.LoraLoaderModelOnly().load_lora_model_only(model, stock_nodes.lora_file(1), strength_model)


@replaces("ControlNetLoader")
def control_net(control_net_name):
    name = control_net_name.lower()
    return (stock_nodes.fun() if "fun" in name else stock_nodes.instantx("inpaint" in name),)


@replaces("ModelPatchLoader")
def model_patch(name):
    return (stock_nodes.diffsynth(),)


@replaces("LoadImage")
def image(image):
    return stock_nodes.picture(len(image), 64, 64), stock_nodes.left_half(64, 64)


def upscale(samples, width, height, *args, stock=comfy.utils.common_upscale, **kwargs):
    width, height = (side if side <= 128 else max(side // 512, 1) * 32 for side in (width, height))
    return stock(samples, width, height, *args, **kwargs)


comfy.utils.common_upscale = upscale


class ModelMadeInside:
    """Its model comes from nodes that are in no prompt, through a socket of any type."""

    INPUT_TYPES = classmethod(lambda _: {"required": {}})
    RETURN_TYPES, FUNCTION = ("*",), "make"

    def make(self):
        graph = GraphBuilder()
        loader = graph.node("UNETLoader", unet_name="made inside", weight_dtype="default")
        return {"result": (loader.out(0),), "expand": graph.finalize()}


class TwoModels:
    INPUT_TYPES = classmethod(lambda _: {"required": {}})
    RETURN_TYPES, FUNCTION, OUTPUT_IS_LIST = ("MODEL",), "load", (True,)

    def load(self):
        return ([nodes.NODE_CLASS_MAPPINGS["UNETLoader"].load(name)[0] for name in ("one", "other")],)


class CountedLatents:
    INPUT_TYPES = classmethod(lambda _: {"required": {"latents": ("LATENT",), "behind": ("LATENT",)}})
    RETURN_TYPES, FUNCTION, OUTPUT_NODE, INPUT_IS_LIST = (), "count", True, True

    def count(self, latents, behind):
        return {"ui": {"count": [len(latents)]}}


class BlockSwap:
    """It replaces a method of its MODEL, as UniBlockSwap does."""

    INPUT_TYPES = classmethod(lambda _: {"required": {"model": ("MODEL",)}})
    RETURN_TYPES, FUNCTION = ("MODEL",), "swap"

    def swap(self, model):
        clone = model.clone()
        clone.pin_weight_to_device = lambda key: None
        return (clone,)


class Inspect:
    """Says whether the CLIP and the VAE that it gets are ours, when it works for this model."""

    INPUT_TYPES = classmethod(lambda _: {"required": {"model": ("MODEL",), "clip": ("CLIP",), "vae": ("VAE",)}})
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "inspect", True

    def inspect(self, model, clip, vae):
        settings, injections = model.get_attachment("qwen_fast"), clip.patcher.injections.get("qwen_fast")
        encoder = injections and injections[0].inject.args[0].args[0]
        return {"ui": {"modes": [settings and settings.mode, encoder, getattr(vae, "precision", None)]}}


def stand_in(inputs, outputs, work):
    members = {"INPUT_TYPES": classmethod(lambda _: {"required": inputs}), "RETURN_TYPES": outputs}
    return type("StandIn", (), members | {"FUNCTION": "work", "work": staticmethod(work)})


NODE_CLASS_MAPPINGS = {node.__name__: node for node in (ModelMadeInside, TwoModels, CountedLatents, BlockSwap, Inspect)}
# Four templates have these, and the tested ComfyUI does not. None of them touches a model.
nodes.NODE_CLASS_MAPPINGS |= {
    "ConditioningLoader": stand_in(
        {
            "conditioning_name": (
                "COMBO",
                {"options": [f"marigold_v2_{kind}_conditioning.safetensors" for kind in MAPS]},
            )
        },
        ("CONDITIONING",),
        lambda **_: (seeded_conditioning(9, 0, context_dim=CONTEXT),),
    ),
    "MarigoldV2PostProcess": stand_in(
        {"image": ("IMAGE",), "prediction": ("COMBO", {"options": MAPS})}, ("IMAGE",), lambda image, **_: (image,)
    ),
    "CameraAngle": stand_in({"image": ("IMAGE",)}, ("LOAD3D_CAMERA", "STRING"), lambda **_: (None, "from the left")),
}
