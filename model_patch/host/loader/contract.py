"""What happens when ComfyUI's loader is not as we assume: it does its ordinary work, and the status says so."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from ....kernels.backend import Refusal
from ..sampling import must_propagate
from ..version import UPDATE_BOTH

LOG = logging.getLogger(__name__)


class UnknownLoaderError(Exception):
    """Says what is not as we assume."""


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise UnknownLoaderError(otherwise)


class Contract:
    """For one run of one model."""

    def __init__(self) -> None:
        self.refusal: Refusal | None = None

    @contextmanager
    def checked(self) -> Iterator[None]:
        """An error inside is kept as the refusal, and what follows the `with` block runs."""
        try:
            yield
        except Exception as error:
            if must_propagate(error):
                raise
            LOG.debug("Qwen Fast: ComfyUI loads the model in its own way.", exc_info=error)
            cause = str(error) if isinstance(error, UnknownLoaderError) else repr(error)
            reason = f"ComfyUI's loader is not as Qwen Fast knows it ({cause}), so it loads the model in its own way"
            self.refusal = self.refusal or Refusal(reason, UPDATE_BOTH)
