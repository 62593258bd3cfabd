"""Runs the chosen cases for each contender, and sets their figures side by side."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from ..server import Server, examples
from ..server.examples import Json
from . import cases
from .session import STOCK, Session

if TYPE_CHECKING:
    from ..bench.card import Card

CASES = ("lora", "laps", "working", "restart", "strengths", "bf16")
BF16_FILE = "qwen_image_bf16.safetensors"
Table = dict[str, dict[str, float]]  # by row, then by contender


def measure(server: Server, example: Json, options: argparse.Namespace, link: Callable[[Server], None]) -> Table:
    """Our modes go first, so that kernels are cached by the time that a fresh server needs them."""
    from ..bench.card import Card

    table: Table = {}
    contenders = ["fast", *options.also, STOCK]

    def record(session: Session, rows: cases.Rows) -> None:
        for name, figure in rows:
            table.setdefault(name, {})[session.contender] = figure
            print(f"{session.contender}, {name}: {figure}", flush=True)

    with ExitStack() as stack:
        fresh = [(name, job, stack.enter_context(Server())) for name, job in _fresh(example, contenders, options)]
        for *_, other in fresh:
            link(other)
            other.client.get("/queue")  # waits for it, as a server that is starting would disturb the timing
        server.client.free()
        card = Card()
        for contender in contenders:
            session = Session(server, example, contender, not options.no_encoder)
            for rows in _in_a_warm_server(session, card, options):
                record(session, rows)
        server.client.free()
        for contender, job, other in fresh:
            session = Session(other, job, contender, not options.no_encoder)
            record(session, cases.restart(session, "" if job is example else " on a bf16 file"))
            if job is example and "strengths" in options.cases:
                record(session, cases.strengths(session))
            other.process.kill()
    return table


def _in_a_warm_server(session: Session, card: "Card", options: argparse.Namespace) -> Iterator[cases.Rows]:
    if "lora" in options.cases:
        yield cases.lora(session, options.prompts)
    if "laps" in options.cases:
        yield cases.laps(session)
    if "working" in options.cases:
        yield cases.working(session, card)
    yield cases.capped(session, card, options.vram, options.prompts)


def _fresh(example: Json, contenders: Sequence[str], options: argparse.Namespace) -> Iterator[tuple[str, Json]]:
    """The contenders and workflows that need a server of their own."""
    if {"restart", "strengths"} & set(options.cases):
        yield from ((contender, example) for contender in contenders)
    if "bf16" in options.cases:
        on_bf16 = examples.with_inputs(example, "QwenFastLoader", unet_name=BF16_FILE)
        yield from ((contender, on_bf16) for contender in ("8bit", STOCK))


def as_text(table: Table) -> str:
    """Times to the picture also show the speed-up over stock."""
    contenders = list(dict.fromkeys(name for row in table.values() for name in row))
    width = max(map(len, table))

    def cell(name: str, row: dict[str, float], contender: str) -> str:
        figure = row.get(contender)
        compared = figure and "to picture" in name and contender != STOCK and STOCK in row
        return "-" if figure is None else f"{figure:g}" + (f" ({row[STOCK] / figure:.2f}x)" if compared else "")

    lines = [" " * width + "".join(f"{name:>16}" for name in contenders)]
    lines += [
        f"{name:<{width}}" + "".join(f"{cell(name, row, c):>16}" for c in contenders) for name, row in table.items()
    ]
    return "\n".join(lines)
