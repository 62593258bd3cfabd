"""Gives a VAE a precision. Each of its calls runs on our network if it can, and otherwise on stock's."""

import logging
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from ...kernels.advice import UPDATE
from ...kernels.backend import Refusal
from ..host import vae_layers, vaes
from ..host.prefetch import fetches_undone_on_error
from ..host.sampling import must_propagate
from ..host.vaes import PerCallVae
from ..report import vae as status
from ..report.counters import Report
from ..report.vae import REMEMBERED, STOCK
from ..runtime import pictures
from ..runtime.fingerprint import fingerprint_of
from . import halves
from .halves import DECODER, ENCODER, FastVaeHalf, RefusedError, VaeHalf

LOG = logging.getLogger(__name__)
OTHER_VAE = Refusal("this is not a VAE of Qwen-Image, so it runs as it is")
SEVERAL_FRAMES = Refusal("the VAE got several frames, and the fast path takes one")


def with_precision(vae: Any, precision: str) -> Any:
    """A VAE that we cannot serve is returned as it is."""
    if refusal := vaes.copy_refusal(vae, FastVae) if vae_layers.is_known(vae) else OTHER_VAE:
        with status.counting() as report:
            report.count(STOCK, refusal)
        return vae
    fast = vaes.copy_as(vae, FastVae)
    fast.precision, fast.latent_cache = precision, pictures.PictureCache()
    vaes.own_patcher(fast)
    return fast


class FastVae(vaes.Vae):  # type: ignore[misc]
    """A subclass, because nodes such as Select VAE Device copy a VAE and then change the copy."""

    precision: str
    latent_cache: pictures.PictureCache

    def decode(self, samples_in: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        frames = vaes.frames_in_latent(self, samples_in)
        return self._serve(DECODER, frames, lambda vae: vae.decode(samples_in, *args, **kwargs))

    def decode_tiled(self, samples: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        frames = vaes.frames_in_latent(self, samples)
        return self._serve(DECODER, frames, lambda vae: vae.decode_tiled(samples, *args, **kwargs))

    def encode(self, pixel_samples: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        frames = vaes.frames_in_pixels(self, pixel_samples)
        cacheable = None if args or kwargs or pixel_samples.nbytes > pictures.MAX_BYTES / 2 else pixel_samples
        return self._serve(ENCODER, frames, lambda vae: vae.encode(pixel_samples, *args, **kwargs), cacheable)

    def encode_tiled(self, pixel_samples: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        frames = vaes.frames_in_pixels(self, pixel_samples)
        return self._serve(ENCODER, frames, lambda vae: vae.encode_tiled(pixel_samples, *args, **kwargs))

    def _serve(
        self, half: VaeHalf, frames: int, work: Callable[[PerCallVae], Tensor], pixels: Tensor | None = None
    ) -> Tensor:
        """With `pixels`, the result is remembered."""
        with status.counting() as report:
            changed = self._change_refusal(half)
            pixels = None if changed else pixels
            refusal = None
            if self.precision == "fast":
                refusal = changed or (SEVERAL_FRAMES if frames > 1 else halves.refusal(self, half))
                try:
                    if refusal is None:
                        with fetches_undone_on_error(self.first_stage_model):
                            return self._run(work, pixels, report, FastVaeHalf(self, half, report))
                except Exception as error:
                    refusal = _refusal_for(error)
            result = self._run(work, pixels, report)  # if the input is at fault, stock raises its own error
            report.count(STOCK, refusal)
            return result

    def _change_refusal(self, half: VaeHalf) -> Refusal | None:
        if not vae_layers.is_known(self):
            return OTHER_VAE
        model = self.first_stage_model
        try:
            return vaes.patch_refusal(self) or vae_layers.change_refusal(model, getattr(model, half.part))
        except Exception as error:  # In a ComfyUI of another age, the VAE may be built otherwise.
            return _refusal_for(error)

    def _run(
        self,
        work: Callable[[PerCallVae], Tensor],
        pixels: Tensor | None,
        report: Report,
        network: FastVaeHalf | None = None,
    ) -> Tensor:
        call = PerCallVae.of(self)
        if network is not None:
            call.run_on(network)
        if pixels is None:
            return work(call)
        how = vaes.encoding_key(self), network is None, pixels.stride()  # stock's rounding follows the layout
        known = self.latent_cache.find(how, pixels)
        if known is not None and known["weights"] == self._fingerprint():
            latent: Tensor = known["latent"]
            report.count(REMEMBERED)
        else:
            latent = work(call)
            if not call.fell_back_to_tiles:
                self.latent_cache.put(how, pixels, {"latent": latent, "weights": self._fingerprint()})
        self.latent_cache.trim()
        return latent

    def _fingerprint(self) -> Hashable:
        parts = (part for name, part in self.first_stage_model.named_children() if name != DECODER.part)
        return fingerprint_of(weight for part in parts for weight in part.parameters())


def _refusal_for(error: Exception) -> Refusal:
    if must_propagate(error):
        raise error
    if isinstance(error, RefusedError):
        return error.refusal
    LOG.debug("Qwen Fast: the fast VAE failed.", exc_info=error)
    return Refusal(f"the fast VAE failed ({error!r})", UPDATE)
