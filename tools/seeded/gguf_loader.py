"""An imitation of the loader node of city96/ComfyUI-GGUF, for tests and benchmarks where the real one is absent.

It has what matters to us in that pack: a tensor subclass that reports the unpacked shape, Linear and LayerNorm
subclasses, LoRAs that hang on the tensor as `patches` while `weight_function` goes unread, and a patcher without
dynamic VRAM. It unpacks in fp32 where the real one rounds to fp16, and its speed says nothing about the real one's.

BF16 norms and biases stay packed, as they do in calcuis/gguf. ComfyUI-GGUF widens them as it reads the file.
"""

import warnings
from collections.abc import Callable
from typing import Any

import comfy.lora
import comfy.model_patcher
import comfy.ops
import comfy.sd
import comfy.utils
import folder_paths
import gguf
import torch
from torch import Tensor, nn

from ...kernels.gguf_types import PACKINGS, unpacked

Types = gguf.GGMLQuantizationType
FOLDER = "unet_gguf"

folder_paths.folder_names_and_paths[FOLDER] = (folder_paths.folder_names_and_paths["diffusion_models"][0], {".gguf"})


class PackedTensor(Tensor):
    tensor_type: Types
    tensor_shape: torch.Size
    patches: list[tuple[list[Any], str]]

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        shape: torch.Size = getattr(self, "tensor_shape", self.size())
        return shape

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        moved = super().to(*args, **kwargs)
        vars(moved).update(vars(self), patches=list(getattr(self, "patches", ())))
        return moved

    def detach(self) -> Tensor:
        """`nn.Parameter` detaches its data, and has to keep the attributes."""
        return self


def is_packed(tensor: Tensor | None) -> bool:
    return getattr(tensor, "tensor_type", Types.F32) not in (Types.F32, Types.F16)


def _values(tensor: Any, like: Tensor) -> Tensor:
    values: Tensor = tensor.as_subclass(Tensor).to(like.device)
    if not is_packed(tensor):
        return values.to(like.dtype)
    if tensor.tensor_type.name in PACKINGS and values.ndim == 2:
        values = unpacked(values, PACKINGS[tensor.tensor_type.name])
    else:
        values = torch.from_numpy(gguf.dequantize(values.cpu().numpy(), tensor.tensor_type))
    values = values.to(like)
    for patches, key in tensor.patches:
        values = comfy.lora.calculate_weight(patches, values, key)
    return values


class PackedLayer(nn.Module):
    weight: Any
    bias: Any
    forward_ggml_cast_weights: Callable[[Tensor], Tensor]

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *_: Any, **__: Any) -> None:
        for part in ("weight", "bias"):
            if prefix + part in state_dict:
                setattr(self, part, nn.Parameter(state_dict[prefix + part], requires_grad=False))

    def cast_bias_weight(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        return _values(self.weight, x), None if self.bias is None else _values(self.bias, x)

    def forward_comfy_cast_weights(self, x: Tensor) -> Tensor:
        if is_packed(self.weight) or is_packed(self.bias):
            return self.forward_ggml_cast_weights(x).as_subclass(Tensor)
        result: Tensor = super().forward_comfy_cast_weights(x)  # type: ignore[misc]
        return result.as_subclass(Tensor)


class PackedOperations(comfy.ops.manual_cast):  # type: ignore[misc]
    class Linear(PackedLayer, comfy.ops.manual_cast.Linear):  # type: ignore[misc]
        def __init__(self, in_features: int, out_features: int, *_: Any, **__: Any) -> None:
            nn.Module.__init__(self)
            self.in_features, self.out_features = in_features, out_features
            self.weight = self.bias = None

        def forward_ggml_cast_weights(self, x: Tensor) -> Tensor:
            return nn.functional.linear(x, *self.cast_bias_weight(x))

    class LayerNorm(comfy.ops.manual_cast.LayerNorm):  # type: ignore[misc]
        def forward_comfy_cast_weights(self, x: Tensor) -> Tensor:
            normed: Tensor = super().forward_comfy_cast_weights(x)
            return normed.as_subclass(Tensor)


class PackedNormOperations(PackedOperations):
    class RMSNorm(PackedLayer, comfy.ops.manual_cast.RMSNorm):  # type: ignore[misc]
        normalized_shape: tuple[int, ...]
        eps: float

        def forward_ggml_cast_weights(self, x: Tensor) -> Tensor:
            return nn.functional.rms_norm(x, self.normalized_shape, self.cast_bias_weight(x)[0], self.eps)


class PackedPatcher(comfy.model_patcher.ModelPatcher):  # type: ignore[misc]
    def patch_weight_to_device(self, key: str, *args: Any, **kwargs: Any) -> None:
        weight = comfy.utils.get_attr(self.model, key)
        if not is_packed(weight):
            super().patch_weight_to_device(key, *args, **kwargs)
        elif key in self.patches:
            weight.patches = [(self.patches[key], key)]

    def unpatch_model(self, device_to: torch.device | None = None, unpatch_weights: bool = True) -> None:
        for weight in filter(is_packed, self.model.parameters() if unpatch_weights else ()):
            weight.patches = []
        super().unpatch_model(device_to, unpatch_weights)

    def load(self, *args: Any, **kwargs: Any) -> None:
        super().load(*args, **kwargs | {"force_patch_weights": True})


def _tensor(stored: gguf.ReaderTensor) -> PackedTensor:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the file is mapped read-only
        tensor = torch.from_numpy(stored.data).as_subclass(PackedTensor)
    tensor.tensor_type, tensor.tensor_shape = stored.tensor_type, torch.Size(stored.shape[::-1].tolist())
    tensor.patches = []
    return tensor


class UnetLoaderGGUF:
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "load_unet"
    CATEGORY = "Qwen Fast helpers"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:  # noqa: N802 (ComfyUI's name)
        return {"required": {"unet_name": (folder_paths.get_filename_list(FOLDER),)}}

    def load_unet(self, unet_name: str) -> tuple[Any]:
        reader = gguf.GGUFReader(folder_paths.get_full_path("diffusion_models", unet_name))
        weights = {stored.name: _tensor(stored) for stored in reader.tensors}
        packs_norms = any(is_packed(tensor) and len(tensor.shape) == 1 for tensor in weights.values())
        operations = PackedNormOperations if packs_norms else PackedOperations
        loaded = comfy.sd.load_diffusion_model_state_dict(weights, {"custom_operations": operations})
        return (PackedPatcher(loaded.model, loaded.load_device, loaded.offload_device),)


NODE_CLASS_MAPPINGS = {"UnetLoaderGGUF": UnetLoaderGGUF}
