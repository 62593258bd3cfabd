"""From files to a MODEL."""

from .model import load_model

__all__ = ["load_model"]
