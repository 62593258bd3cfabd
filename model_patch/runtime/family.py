"""What a family of diffusion models has to supply. The text encoder and the VAE need none of it."""

from collections.abc import Iterable
from typing import Any, Protocol

from torch import Tensor

from ..host.overrides import Override
from ..host.types import Executor, Patcher, Transformer
from ..linear.formats.protocol import Role
from .context import RunContext


class Runner(Protocol):
    """Serves one network for one run."""

    def forward(self, executor: Executor[Transformer], *args: Any, **kwargs: Any) -> Tensor:
        """Stands in for the network's forward, which `executor` would run."""

    def close(self) -> None: ...


class DiffusionFamily(Protocol):
    @property
    def name(self) -> str:
        """As the status gives it."""

    @property
    def class_name(self) -> str:
        """Of ComfyUI's network."""

    def roles(self, network: Transformer) -> Iterable[tuple[str, Role]]:
        """The linear layers that the runner multiplies by itself, by their names in the network."""

    def during_run(self, patcher: Patcher, mode: str) -> Override:
        """What has to be in place from before ComfyUI loads the model."""

    def runner(self, context: RunContext) -> Runner: ...
