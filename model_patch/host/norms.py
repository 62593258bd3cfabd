"""Whether a norm computes what our kernels do. Loaders such as GGUF's bring subclasses, which are put to a probe."""

from collections.abc import Hashable, Mapping
from enum import Enum
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from .gguf import fetch_patched
from .types import Layer

# What every module has, and dynamic VRAM's bookkeeping.
NO_SETTINGS = {*vars(nn.Module()), "seed_key", "_pin_state", "_v_signature"}
PLAIN_VALUES = (bool, int, float, str, Enum, torch.dtype, type(None))

_probed: WeakKeyDictionary[type, dict[Hashable, bool]] = WeakKeyDictionary()  # a class may hold a model


def is_layer_norm(norm: Any, width: int, device: torch.device, dtype: torch.dtype) -> bool:
    """Over `width` channels, with neither weight nor bias."""
    if not (isinstance(norm, nn.LayerNorm) and _spans(norm, width)):
        return False
    return all(part is None for part in norm._parameters.values()) and _agrees(norm, device, dtype)


def is_rms_norm(norm: Any, width: int, device: torch.device, dtype: torch.dtype) -> bool:
    """Over `width` channels, with a weight that ComfyUI can fetch."""
    if not (isinstance(norm, nn.RMSNorm) and _spans(norm, width) and hasattr(norm, "weight_function")):
        return False
    return norm._parameters.get("weight") is not None and _agrees(norm, device, dtype)


def _spans(norm: nn.LayerNorm | nn.RMSNorm, width: int) -> bool:
    return tuple(norm.normalized_shape) == (width,) and isinstance(norm.eps, float)


def _agrees(norm: Any, device: torch.device, dtype: torch.dtype) -> bool:
    if type(norm).__module__ == "comfy.ops":
        return True
    configuration = _configuration(norm)
    if configuration is None:
        return _probe(norm, device, dtype)
    probed, key = _probed.setdefault(type(norm), {}), (configuration, device, dtype)
    if key not in probed:
        probed[key] = _probe(norm, device, dtype)
    return probed[key]


def _configuration(norm: Layer) -> Hashable | None:
    """All that tells it from others of its class, but the weight's values. None if it is more than plain values."""
    tensors = {name: part for name, part in (norm._parameters | norm._buffers).items() if part is not None}
    settings = {name: value for name, value in vars(norm).items() if name not in NO_SETTINGS}
    if (weight := tensors.pop("weight", None)) is not None:  # GGUF hangs its format and its LoRAs on the tensor
        settings |= {f"weight.{name}": value for name, value in vars(weight).items()}
        settings["weight"] = (type(weight).__qualname__, weight.dtype)
    return None if tensors else _frozen(settings)


def _frozen(settings: Mapping[str, object]) -> Hashable | None:
    rows = [(name, *value) if isinstance(value, tuple | list) else (name, value) for name, value in settings.items()]
    return tuple(rows) if all(isinstance(value, PLAIN_VALUES) for row in rows for value in row) else None


def _probe(norm: Any, device: torch.device, dtype: torch.dtype) -> bool:
    """Asks for the very bits, since mode exact relies on the answer too."""
    x = _samples(norm.normalized_shape[0], dtype).to(device)
    if isinstance(norm, nn.LayerNorm):
        expected = nn.functional.layer_norm(x, x.shape[-1:], eps=norm.eps)
    else:
        with fetch_patched(norm, x) as weight:
            expected = nn.functional.rms_norm(x, x.shape[-1:], weight.data.to(dtype), norm.eps)
    found = norm(given := x.clone())
    return found.dtype == dtype and torch.equal(found, expected) and torch.equal(given, x)


def _samples(width: int, dtype: torch.dtype) -> Tensor:
    """Rows off centre, from so small that epsilon decides to as large as the real model's residual stream."""
    sizes = torch.tensor([1e-4, 1e-3, 1.0, 30.0, min(1e7, torch.finfo(dtype).max / 16)], device="cpu")
    values = torch.randn(2, len(sizes), width, generator=torch.Generator().manual_seed(0), device="cpu") + 0.5
    return (values * sizes[:, None]).to(dtype)
