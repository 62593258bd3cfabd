"""Where we join a VAE. ComfyUI keeps its cropping, loading, batches and tiles, and gets another network to call."""

from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar

import comfy.sd
import torch
from torch import Tensor

from ...kernels.backend import Refusal
from .cloning import instance_overrides
from .encoders import skip_redundant_loads
from .memory import may_lock_pages
from .patchers import is_patched_mid_run
from .vae_layers import UNPATCH

Vae = comfy.sd.VAE
Copy = TypeVar("Copy")
MAX_LOCKED = 2**27  # bytes for one copy; PyTorch keeps the RAM that it has locked
SMALLEST_TILE, LARGEST_TILE = 32, 128  # sides in the latent, after running out of memory
SETTINGS = ("vae_dtype", "device", "output_device", "crop_input", "pad_channel_value", "not_video", "process_input")


class ImageNetwork(Protocol):
    """Its shapes are those of one picture, channels first."""

    def __call__(self, picture: Tensor) -> Tensor: ...
    def output_shape(self, shape: tuple[int, int, int]) -> tuple[int, int, int]: ...
    def memory(self, shape: tuple[int, int, int]) -> int: ...


def copy_refusal(vae: Any, ours: type) -> Refusal | None:
    """Refuses a VAE that another pack has given behaviour which `copy_as` would lose."""
    lost = [] if type(vae) in (Vae, ours) else [type(vae).__name__]
    lost += [name for name in vars(vae) if callable(getattr(Vae, name, None))] + instance_overrides(vae.patcher)
    return Refusal(f"a copy of this VAE would lose another node pack's {', '.join(lost)}", UNPATCH) if lost else None


def copy_as(vae: Any, cls: type[Copy]) -> Copy:
    """A VAE has no `clone`, so ComfyUI's own nodes make a shallow copy too."""
    copied = object.__new__(cls)
    vars(copied).update(vars(vae))
    return copied


def own_patcher(vae: Any) -> None:
    """The weights stay shared."""
    vae.patcher = vae.patcher.clone()
    skip_redundant_loads(vae.patcher)


def patch_refusal(vae: Any) -> Refusal | None:
    """Refuses what ComfyUI would only put into the network as it loads it."""
    patcher = vae.patcher
    if patcher.object_patches or patcher.injections or is_patched_mid_run(patcher):
        return Refusal("another node pack patches the VAE's network", UNPATCH)
    return None


def encoding_key(vae: Any) -> Hashable:
    """All that a latent depends on besides the picture, if nothing refuses the VAE."""
    settings = (getattr(vae, name, None) for name in SETTINGS)
    return id(vae.first_stage_model), vae.patcher.patches_uuid, vae.vae_output_dtype(), *settings


def frames_in_pixels(vae: Any, pixels: Tensor) -> int:
    """A video VAE takes a batch of pictures for the frames of one video."""
    if pixels.ndim == 5:
        return pixels.shape[1]
    return len(pixels) if vae.latent_dim == 3 and not vae.not_video else 1


def frames_in_latent(vae: Any, latent: Tensor) -> int:
    return latent.shape[2] if vae.latent_dim == 3 and latent.ndim == 5 else 1


class PerCallVae(Vae):  # type: ignore[misc,valid-type]
    """Stock's VAE for the length of one call, so that nothing shared is patched."""

    fell_back_to_tiles = False
    _largest_tile: int | None = None

    @classmethod
    def of(cls, vae: Any) -> "PerCallVae":
        """A later node may have wrapped the VAE's methods. This call comes from inside those wrappers."""
        call = copy_as(vae, cls)
        for name in ("encode", "encode_tiled", "decode", "decode_tiled"):
            call.__dict__.pop(name, None)
        return call

    def run_on(self, network: ImageNetwork) -> None:
        process_input: Callable[[Tensor], Tensor] = vars(self)["process_input"]
        device = self.device
        self.first_stage_model = _FirstStage(network)
        self.process_input = lambda pixels: process_input(_upload(pixels, device))
        self.memory_used_encode = self.memory_used_decode = lambda shape, dtype: network.memory(_one_picture(shape))

    def decode(self, samples_in: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Out of memory, ComfyUI takes tiles as large as the estimate allows. Ours would allow the whole picture."""
        if isinstance(self.first_stage_model, _FirstStage):
            self._largest_tile = min(max(max(samples_in.shape[-2:]) // 2, SMALLEST_TILE), LARGEST_TILE)
        return super().decode(samples_in, *args, **kwargs)

    def decode_tiled_3d(self, samples: Tensor, **tiles: Any) -> Any:
        if (side := self._largest_tile) and tiles.get("tile_x", 0) > side:
            tiles |= {"tile_x": side, "tile_y": side, "overlap": (1, side // 4, side // 4)}
        return super().decode_tiled_3d(samples, **tiles)

    def encode_tiled_(self, *args: Any, **kwargs: Any) -> Any:
        self.fell_back_to_tiles = True
        return super().encode_tiled_(*args, **kwargs)

    def encode_tiled_3d(self, *args: Any, **kwargs: Any) -> Any:
        self.fell_back_to_tiles = True
        return super().encode_tiled_3d(*args, **kwargs)


class _FirstStage:
    """Takes a batch one picture at a time, so that neither its size nor the free memory changes any bytes."""

    comfy_has_chunked_io = True  # ComfyUI then hands us its output, which saves two copies into fresh RAM

    def __init__(self, network: ImageNetwork) -> None:
        self._network = network

    def encode(self, pixels: Tensor, device: torch.device | None = None) -> Tensor:
        return torch.stack([self._run(picture) for picture in pixels])

    def decode(self, latent: Tensor, output_buffer: Tensor | None = None) -> Tensor:
        if output_buffer is None:
            return torch.stack([self._run(picture) for picture in latent])
        for picture, out in zip(latent, output_buffer, strict=True):
            _download(self._run(picture), out)
        return output_buffer

    def decode_output_shape(self, shape: torch.Size) -> tuple[int, ...]:
        channels, height, width = self._network.output_shape(_one_picture(shape))
        return shape[0], channels, *shape[2:-2], height, width

    def _run(self, picture: Tensor) -> Tensor:
        if picture.ndim == 3:
            return self._network(picture)
        (frame,) = picture.unbind(1)
        return self._network(frame).unsqueeze(1)


def _one_picture(shape: torch.Size) -> tuple[int, int, int]:
    return shape[1], shape[-2], shape[-1]


def _goes_through_locked_ram(x: Tensor, card: torch.device, ram: torch.device) -> bool:
    """The driver copies pageable RAM several times as slowly."""
    return (card.type, ram.type) == ("cuda", "cpu") and x.nbytes <= MAX_LOCKED and may_lock_pages()


def _upload(pixels: Tensor, device: torch.device) -> Tensor:
    if _goes_through_locked_ram(pixels, device, pixels.device):
        return torch.empty_like(pixels, pin_memory=True).copy_(pixels).to(device, non_blocking=True)
    return pixels.to(device)


def _download(picture: Tensor, out: Tensor) -> None:
    if _goes_through_locked_ram(picture, picture.device, out.device):
        out.zero_()  # the system hands out its pages now, while the card is still at work
        picture = torch.empty_like(picture, device="cpu", pin_memory=True).copy_(picture)
    out.copy_(picture)
