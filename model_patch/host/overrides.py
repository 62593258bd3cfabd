"""Changes an object for the length of a `with` block, so that nothing of ours stays on what clones share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_ABSENT = object()


@contextmanager
def overriding(name: str, values: Iterable[tuple[object, object]]) -> Iterator[None]:
    """Sets the instance attribute `name` on each (owner, value) pair."""
    saved = []
    try:
        for owner, value in values:
            saved.append((vars(owner), vars(owner).get(name, _ABSENT)))
            vars(owner)[name] = value
        yield
    finally:
        for attributes, old in reversed(saved):
            if old is _ABSENT:
                attributes.pop(name, None)
            else:
                attributes[name] = old
