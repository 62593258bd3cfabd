"""What lives on one patcher object, and so is left behind by its `clone()`."""

from typing import Any

from ..settings import KEY
from .types import Patcher


def instance_overrides(patcher: Patcher) -> list[str]:
    """The names of the methods that another pack has set on this very object."""
    return sorted(name for name, value in vars(patcher).items() if _is_override(patcher, name, value))


def _is_override(patcher: Patcher, name: str, value: object) -> bool:
    method = getattr(type(patcher), name, None)
    restored = getattr(value, "__func__", None) is method and getattr(value, "__self__", None) is patcher
    ours = str(getattr(value, "__module__", "")).startswith(f"{__package__}.")  # `overrides` sets some during a run
    return callable(method) and not restored and not ours


def memo(patcher: Patcher) -> dict[str, Any]:
    """A place for what should live exactly as long as this patcher.

    A weak dictionary would not do: a value that refers to its key, however indirectly, keeps both for ever.
    """
    found: dict[str, Any] = vars(patcher).setdefault(f"_{KEY}_memo", {})
    return found
