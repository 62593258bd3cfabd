"""What we need of ComfyUI's objects. These classes only declare it, and hold no code."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

Options = dict[str, Any]  # ComfyUI's `transformer_options`
Owner_co = TypeVar("Owner_co", covariant=True)


class Layer(nn.Module):
    """A module whose weights ComfyUI loads: a linear layer, a norm or an attention. Each has only some of these."""

    weight: Tensor
    bias: Tensor | None
    in_features: int
    out_features: int
    eps: float
    normalized_shape: tuple[int, ...]
    heads: int
    weight_function: list[Callable[[Tensor], Tensor]]
    bias_function: list[Callable[[Tensor], Tensor]]


class Transformer(nn.Module):
    """The network itself, which ComfyUI calls the diffusion model."""

    transformer_blocks: nn.ModuleList
    inner_dim: int
    time_text_embed: nn.Module
    default_ref_method: str


class ModelSampling(Protocol):
    def timestep(self, sigma: Tensor) -> Tensor: ...


class BaseModel(Protocol):
    """The network with its sampling rules. All clones of a MODEL share one."""

    diffusion_model: Transformer
    model_sampling: ModelSampling
    current_weight_patches_uuid: Hashable

    def get_dtype(self) -> torch.dtype: ...
    def get_dtype_inference(self) -> torch.dtype: ...
    def modules(self) -> Iterator[Layer]: ...


class Backup(NamedTuple):
    weight: Tensor


class Patcher(Protocol):
    """A MODEL: the shared `BaseModel`, and what this branch of the workflow changes in it."""

    model: BaseModel
    parent: Patcher | None
    load_device: torch.device
    offload_device: torch.device
    model_options: dict[str, Any]
    patches: dict[str, list[Any]]
    patches_uuid: Hashable
    backup: dict[str, Backup]
    object_patches: dict[str, object]
    object_patches_backup: dict[str, object]
    weight_wrapper_patches: dict[str, object]
    hook_patches: dict[object, object]
    injections: dict[str, object]
    cached_patcher_init: tuple[Any, ...] | None
    load: Callable[..., None]
    partially_load: Callable[..., object]

    def clone(self) -> Patcher: ...
    def is_dynamic(self) -> bool: ...
    def model_size(self) -> int: ...
    def loaded_size(self) -> int: ...
    def get_free_memory(self, device: torch.device) -> int: ...
    def get_model_object(self, name: str) -> Any: ...
    def get_attachment(self, key: str) -> Any: ...
    def set_attachments(self, key: str, attachment: object) -> None: ...
    def add_wrapper_with_key(self, place: str, key: str, wrapper: Callable[..., Any]) -> None: ...
    def remove_wrappers_with_key(self, place: str, key: str) -> None: ...
    def add_callback_with_key(self, event: str, key: str, callback: Callable[..., Any]) -> None: ...
    def remove_callbacks_with_key(self, event: str, key: str) -> None: ...
    def get_all_callbacks(self, event: str) -> list[Callable[..., Any]]: ...
    def get_additional_models_with_key(self, key: str) -> list[Patcher]: ...
    def model_patches_models(self) -> list[Patcher]: ...
    def match_multigpu_clones(self) -> None: ...
    def detach(self) -> object: ...
    def eject_model(self) -> None: ...
    def unpatch_model(self, *, unpatch_weights: bool) -> None: ...
    def partially_unload(self, device_to: torch.device, memory_to_free: float) -> int: ...
    def _load_list(self, **options: Any) -> list[Any]: ...


class Guider(Protocol):
    """Runs one sampling: it loads the model, and combines the conditions' predictions."""

    model_patcher: Patcher
    model_options: dict[str, Any]
    original_conds: dict[str, list[dict[str, Any]]]


class Executor(Protocol, Generic[Owner_co]):
    """What a wrapper calls to go on: the next wrapper, or at last the wrapped method of `class_obj`."""

    @property
    def class_obj(self) -> Owner_co: ...

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor: ...
