"""The encoder or the decoder of one VAE, as ComfyUI calls it in place of its own."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from ...kernels.backend import Refusal, device_refusal
from ...kernels.dispatch import Dispatcher
from ...kernels.operation import HALF_TYPES
from ..host.vae_layers import in_any_type
from ..report.counters import Report
from ..report.vae import DECODED, ENCODED
from . import check
from .network import Network, decoder_of, encoder_of

IN_FP32 = Refusal("the VAE computes in fp32, and the fast path takes bf16 or fp16", "Start ComfyUI without --fp32-vae.")
RAGGED = Refusal("a tile's size is no multiple of the VAE's compression")

_verdicts: WeakKeyDictionary[nn.Module, dict[Hashable, Refusal | None]] = WeakKeyDictionary()


class VaeHalf(NamedTuple):
    part: str  # of ComfyUI's model
    method: str  # which runs that part
    counter: str
    build: Callable[[nn.Module], Network]
    check_size: tuple[int, int]


ENCODER = VaeHalf("encoder", "encode", ENCODED, encoder_of, check.PICTURE)
DECODER = VaeHalf("decoder", "decode", DECODED, decoder_of, check.LATENT)


class RefusedError(Exception):
    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.reason)
        self.refusal = refusal


def refusal(vae: Any, half: VaeHalf) -> Refusal | None:
    """What is known before anything runs."""
    if refused := device_refusal(vae.device):
        return refused
    return _verdicts.get(vae.first_stage_model, {}).get(_kind(vae, half)) if vae.vae_dtype in HALF_TYPES else IN_FP32


def _kind(vae: Any, half: VaeHalf) -> Hashable:
    return half.part, vae.device, vae.vae_dtype


class FastVaeHalf:
    """A `ImageNetwork`. ComfyUI has loaded the weights by the time that it calls this."""

    def __init__(self, vae: Any, half: VaeHalf, report: Report) -> None:
        self._model, self._half, self._kind, self._report = vae.first_stage_model, half, _kind(vae, half), report
        self._has_frames = vae.latent_dim == 3
        self._size_step = vae.spacial_compression_encode() if half is ENCODER else 1
        self._network, self._ops = half.build(self._model), Dispatcher(report, {})

    def __call__(self, picture: Tensor) -> Tensor:
        if any(side % self._size_step for side in picture.shape[1:]):
            raise RefusedError(RAGGED)
        verdicts = _verdicts.setdefault(self._model, {})
        if self._kind not in verdicts:
            given = check.pattern(len(picture), self._half.check_size).to(picture)
            verdicts[self._kind] = check.first_use(self._network, self._stock, given)
        if refused := verdicts[self._kind]:
            raise RefusedError(refused)
        result = self._network(picture, self._ops)
        self._report.count(self._half.counter)
        return result

    def output_shape(self, shape: tuple[int, int, int]) -> tuple[int, int, int]:
        return self._network.output_shape(*shape)

    def memory(self, shape: tuple[int, int, int]) -> int:
        return self._network.memory(*shape)

    def _stock(self, picture: Tensor) -> Tensor:
        run: Callable[[Tensor], Tensor] = getattr(self._model, self._half.method)
        with in_any_type(self._model):
            return run(picture[None, :, None])[0, :, 0] if self._has_frames else run(picture[None])[0]
