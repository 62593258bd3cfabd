"""From files to a MODEL."""

from .errors import CheckpointError
from .model import load_model

__all__ = ["CheckpointError", "load_model"]
