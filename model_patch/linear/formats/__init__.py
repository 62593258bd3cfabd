"""The weight formats that we multiply by ourselves, one a file. A layer that none recognises is called as it is."""

from ....kernels.backend import Refusal
from ...host.types import Layer
from .converted import Converted
from .dense import Dense
from .fp8 import Fp8
from .gguf import Gguf, unknown_type
from .int8 import Int8
from .kitchen import Kitchen
from .protocol import WeightFormat

FORMATS: tuple[type[WeightFormat], ...] = (Dense, Fp8, Int8, Kitchen, Gguf, Converted)
FOREIGN = Refusal(
    "a linear layer has a format that only its own code reads",
    "A bf16, fp8, int8 convrot or GGUF file runs wholly on the fast path.",
)


def recognise(layer: Layer, dynamic: bool = False) -> WeightFormat | None:
    return next(filter(None, (format.recognise(layer, dynamic) for format in FORMATS)), None)


def why_unknown(layer: Layer) -> Refusal:
    """For a layer that no format recognises."""
    return unknown_type(layer) or FOREIGN
