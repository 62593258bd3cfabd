"""Limits the address range of each model that this server loads from now on, as a smaller card would.

comfy-aimdo reserves no more than the card's whole pages for a range, but hands out addresses up to the size that was
asked for. A weight that lies past the end is never resident.
"""

from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

PAGE = 32 * 2**20

_limited = ExitStack()


def limit(card_bytes: int | None) -> None:
    """Replaces the last limit."""
    _limited.close()
    if card_bytes is None:
        return
    from comfy_aimdo.model_vbar import ModelVBAR

    reserve = ModelVBAR.__init__

    def reserve_less(self: Any, size: int, *args: Any, **kwargs: Any) -> None:
        reserve(self, min(size, card_bytes // PAGE * PAGE), *args, **kwargs)
        self.max_size = size

    _limited.enter_context(patch.object(ModelVBAR, "__init__", reserve_less))
