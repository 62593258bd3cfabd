"""The weight formats that we multiply by ourselves, one a file. A layer that none recognises is called as it is."""

from ...host.types import Layer
from .converted import Converted
from .dense import Dense
from .fp8 import Fp8
from .gguf import Gguf
from .int8 import Int8
from .protocol import WeightFormat

FORMATS: tuple[type[WeightFormat], ...] = (Dense, Fp8, Int8, Gguf, Converted)


def recognise(layer: Layer, dynamic: bool = False) -> WeightFormat | None:
    return next(filter(None, (format.recognise(layer, dynamic) for format in FORMATS)), None)
