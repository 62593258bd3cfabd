"""Runs the chosen cases for each contender, and sets their figures side by side."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..server import Server, examples
from ..server.examples import Json
from . import cases
from .session import STOCK, Session, Timing

if TYPE_CHECKING:
    from ..bench.card import Card

CASES = ("lora", "laps", "working", "strengths", "encoder", "edit", "bf16")
BF16_FILE = "qwen_image_bf16.safetensors"
Table = dict[str, dict[str, float]]  # by row, then by contender


def measure(example: Json, options: argparse.Namespace, servers: Sequence[Server]) -> Table:
    """The first server fills the kernel cache. Each of `jobs` then gets `restarts` that have run nothing."""
    from ..bench.card import Card

    table: Table = {}
    for server in servers:
        server.client.get("/queue")  # waits for it, as a server that is starting would disturb the timing

    def session_on(server: Server, contender: str, on_bf16: bool) -> Session:
        job = examples.with_inputs(example, "QwenFastLoader", unet_name=BF16_FILE) if on_bf16 else example
        return Session(server, job, contender, not options.no_encoder)

    def record(contender: str, found: cases.Rows) -> None:
        for name, figure in found:
            table.setdefault(name, {})[contender] = figure
            print(f"{contender}, {name}: {figure}", flush=True)

    compiler, *fresh = servers
    first, *others = (session_on(compiler, *job) for job in jobs(options) if job[0] != STOCK)
    record(first.contender, cases.restart(first, " on the kernel cache as found"))
    for session in others:
        session.prompt()
    compiler.stop()
    for contender, on_bf16 in jobs(options):
        earlier = [_only_prompt(session_on(fresh.pop(), contender, on_bf16)) for _ in range(options.restarts - 1)]
        session = session_on(fresh.pop(), contender, on_bf16)
        if on_bf16:
            record(contender, cases.restart(session, " on a bf16 file", earlier))
        else:
            record(contender, rows(session, Card(), options, earlier))
        session.server.stop()
    return table


def _only_prompt(session: Session) -> Timing:
    timing = session.prompt()
    session.server.stop()
    return timing


def jobs(options: argparse.Namespace) -> list[tuple[str, bool]]:
    """The contenders, and whether they take the bf16 file."""
    on_bf16 = [("8bit", True), (STOCK, True)] if "bf16" in options.cases else []
    return [*((contender, False) for contender in ("fast", *options.also, STOCK)), *on_bf16]


def rows(session: Session, card: "Card", options: argparse.Namespace, earlier: Sequence[Timing] = ()) -> cases.Rows:
    yield from cases.restart(session, "", earlier)
    if "lora" in options.cases:
        yield from cases.lora(session, options.prompts)
    if "strengths" in options.cases:
        yield from cases.strengths(session)
    if "laps" in options.cases:
        yield from cases.laps(session)
    if "working" in options.cases:
        yield from cases.working(session, card)
    if "encoder" in options.cases:
        yield from cases.encoder(session, card, options.prompts)
    yield from cases.capped(session, card, options.vram, options.prompts)
    if "edit" in options.cases:  # last, as ComfyUI drops the LoRA for it
        yield from cases.edit(session, options.prompts)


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
