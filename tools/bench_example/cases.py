"""What people do with the example besides changing its text. Each case yields named figures for one contender."""

import statistics
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ..server import examples
from ..server.examples import Json
from .session import STOCK, Session, Timing, median

if TYPE_CHECKING:
    from ..bench.card import Card

Rows = Iterator[tuple[str, float]]
# The model's seven usual aspect ratios, as shares of the square picture's side.
SHAPES = [(83, 83), (104, 58), (58, 104), (92, 69), (69, 92), (99, 66), (66, 99)]
USUAL_TOKENS = 60
STRENGTHS = [1 - step / 20 for step in range(1, 11)]


def capped(session: Session, card: "Card", caps: Sequence[int], prompts: int) -> Rows:
    if not caps:
        return
    session.empty_card()
    for gib in sorted(caps):  # a cap can be widened while the server holds weights
        card.cap(gib + 0.5)  # and the server's own context
        yield from _stages(f"{gib} GiB free", session.warm(prompts))
    card.cap(None)


def lora(session: Session, prompts: int) -> Rows:
    yield from _stages("whole card", session.warm(prompts))
    if session.contender != STOCK:
        yield "no LoRA: sampler, s", session.warm(prompts, examples.without_lora(session.example)).sampler


def restart(session: Session, name: str, earlier: Sequence[Timing] = ()) -> Rows:
    """For a server that has run nothing yet. `earlier` are the first prompts of others like it."""
    timing = median([*earlier, session.prompt()])
    yield f"first prompt{name}, s", timing.picture
    yield f"first prompt{name}: encoder, s", timing.encoder


def encoder(session: Session, card: "Card", prompts: int) -> Rows:
    session.empty_card()
    with card.watch() as readings:
        seconds = [session.encode(USUAL_TOKENS) for _ in range(2 + prompts)][2:]  # one loads, and one records graphs
    yield f"{USUAL_TOKENS} tokens: encoder, s", statistics.median(seconds)
    if readings:
        yield f"{USUAL_TOKENS} tokens: encoder's VRAM, GiB", round(max(readings) - readings[0], 2)


def edit(session: Session, prompts: int) -> Rows:
    timings = [session.prompt(edit_job(session.example, colour)) for colour in range(1 + prompts)]
    yield from _stages("edit", median(timings[1:]))


def edit_job(example: Json, colour: int) -> Json:
    """The Edit example in 4 steps at cfg 1, on the other example's file. Each colour is a new picture."""
    job = examples.with_inputs(examples.load(examples.EDIT), "QwenFastSampler", steps=4, cfg=1)
    picture = {"width": 1024, "height": 1024, "batch_size": 1, "color": colour}
    job[examples.node_id(job, "LoadImage")] = {"class_type": "EmptyImage", "inputs": picture}
    return examples.with_inputs(job, "QwenFastLoader", **examples.inputs_of(example, "QwenFastLoader"))


def strengths(session: Session) -> Rows:
    import psutil

    changed = (examples.with_inputs(session.example, "LoraLoaderModelOnly", strength_model=s) for s in STRENGTHS)
    session.prompt()  # the last prompt may have had no LoRA
    timing = median(map(session.prompt, changed))
    yield "new strength: sampler, s", timing.sampler
    yield "new strength: captures", timing.captures
    yield "RAM after ten strengths, GB", round(psutil.Process(session.server.process.pid).memory_info().rss / 1e9, 2)


def laps(session: Session) -> Rows:
    if session.contender == STOCK:
        return
    side = examples.inputs_of(session.example, "EmptySD3LatentImage")["width"]
    sizes = [_sized(session, *(max(16, 16 * round(share * side / 83 / 16)) for share in shape)) for shape in SHAPES]
    for name, jobs in (("second lap over seven sizes", sizes), ("repeat at batch 4", [_sized(session, side, side, 4)])):
        counts = [sum(session.prompt(job, decode=False).captures for job in jobs) for _ in range(2)]
        yield f"{name}: captures", counts[-1]


def working(session: Session, card: "Card") -> Rows:
    """What sampling a large picture takes beyond a tiny one, for which the same weights are loaded."""
    side = examples.inputs_of(session.example, "EmptySD3LatentImage")["width"] * 2048 // 1328 // 16 * 16
    session.empty_card()
    session.prompt(_sized(session, 64, 64), decode=False)
    session.vram_in_use()  # which empties the allocator's cache
    with card.watch() as idle:
        pass
    with card.watch() as readings:
        session.prompt(_sized(session, side, side), decode=False)
    if readings:
        yield f"working VRAM at {side}x{side}, GiB", round(max(readings) - idle[-1], 2)


def _sized(session: Session, width: int, height: int, batch: int = 1) -> Json:
    return examples.with_inputs(session.example, "EmptySD3LatentImage", width=width, height=height, batch_size=batch)


def _stages(name: str, timing: Timing) -> Rows:
    yield f"{name}: encoder, s", timing.encoder
    yield f"{name}: sampler, s", timing.sampler
    yield f"{name}: to picture, s", timing.picture
