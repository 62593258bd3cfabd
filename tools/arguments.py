"""Argument types for the subcommands."""

from argparse import ArgumentTypeError
from collections.abc import Callable, Collection


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def count(text: str) -> int:
    return 0 if text == "0" else positive(text)


def picture_side(text: str) -> int:
    if positive(text) % 16:
        raise ArgumentTypeError(f"{text} is not a multiple of 16")
    return int(text)


def vram_sizes(text: str) -> list[int | None]:
    """None stands for the whole card."""
    return [None if part == "all" else positive(part) for part in _split(text)]


def several_of(choices: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if unknown := [name for name in _split(text) if name not in choices]:
            raise ArgumentTypeError(f"no such choice: {', '.join(unknown)} (choose from {', '.join(choices)})")
        return _split(text)

    return parse


def _split(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]
