"""The encoder and the decoder of both VAEs, as stages. A stage ends where the picture takes the least memory."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from ...kernels.dispatch import Dispatcher
from .stage import Shape, Stage
from .steps import AddPooledFork, Attention, Downsample, Fork, Head, Pointwise, Residual, Stem, Step, Upsample

FILTER_BYTES = 256 * 2**20  # for our copies of one stage's weights


class Network:
    def __init__(self, stages: Iterable[Sequence[Step]], channels: int) -> None:
        """Only the first `channels` of the result are wanted."""
        self._stages, self._channels = [Stage(steps) for steps in stages], channels

    def __call__(self, picture: Tensor, ops: Dispatcher) -> Tensor:
        """Both it and the result are (channels, height, width)."""
        x = picture.permute(1, 2, 0).contiguous()
        for stage in self._stages:
            x = stage(x, ops)
        return x.permute(2, 0, 1)[: self._channels].contiguous()

    def output_shape(self, channels: int, height: int, width: int) -> tuple[int, int, int]:
        last = self._shapes(Shape(height, width, channels))[-1]
        return self._channels, last.height, last.width

    def memory(self, channels: int, height: int, width: int) -> int:
        shapes = self._shapes(Shape(height, width, channels))
        return FILTER_BYTES + max(stage.memory(shape) for stage, shape in zip(self._stages, shapes, strict=False))

    def _shapes(self, given: Shape) -> list[Shape]:
        shapes = [given]
        for stage in self._stages:
            shapes.append(stage.shapes(shapes[-1])[-1])
        return shapes


def encoder_of(model: Any) -> Network:
    """The second half of its channels is the latent's variance, which ComfyUI drops too."""
    encoder = model.encoder
    stages: list[list[Step]] = [[Stem(encoder.conv1)]]
    for part in encoder.downsamples:
        if hasattr(part, "avg_shortcut"):
            steps = [Fork(), *map(_step, part.downsamples), AddPooledFork(part.avg_shortcut)]
        else:
            steps = [_step(part)]
        stages[-1] += steps
        if any(isinstance(step, Downsample) for step in steps):
            stages.append([])
    stages[-1] += [*map(_step, encoder.middle), _head(encoder), Pointwise(model.conv1)]
    return Network(stages, model.conv1.out_channels // 2)


def decoder_of(model: Any) -> Network:
    decoder = model.decoder
    stages: list[list[Step]] = [[Pointwise(model.conv2), Stem(decoder.conv1), *map(_step, decoder.middle)]]
    for part in decoder.upsamples:
        if getattr(part, "avg_shortcut", None) is not None:
            *blocks, upsample = part.upsamples
            stages.append([Fork(), *map(_step, blocks), Upsample(upsample.resample[1], part.avg_shortcut)])
        elif hasattr(part, "resample"):
            stages.append([Upsample(part.resample[1])])
        else:
            stages[-1] += map(_step, getattr(part, "upsamples", [part]))
    stages[-1].append(_head(decoder))
    return Network(stages, decoder.head[2].out_channels)


def _step(part: Any) -> Step:
    if hasattr(part, "resample"):
        return Downsample(part.resample[1])
    if hasattr(part, "to_qkv"):
        return Attention(part.proj, part.norm, part.to_qkv)
    first_norm, _, first_layer, norm, _, _, layer = part.residual
    return Residual(layer, norm, first_layer, first_norm, part.shortcut if hasattr(part.shortcut, "weight") else None)


def _head(half: Any) -> Head:
    norm, _, layer = half.head
    return Head(layer, norm)
