"""The prompts of a soak: two laps of the same modes, LoRAs and sizes, so that their VRAM can be compared."""

import random
from dataclasses import dataclass, replace
from itertools import cycle

# The lengths of these two share no factor, so that each mode meets each LoRA.
MODES = ("exact", "fast", "8bit", "off", "fast", "exact", "8bit")
LORAS = (None, ("a", 1.0), ("b", -0.5))
STOCKS_BITS = ("exact", "off")
STRETCH = 8  # prompts in a row on one model, over which its graphs and buffers pile up
UPSETS = ("cancel", "cancel in capture", "out of memory", "unload", "cancel in capture", "cancel", "free")
SHORTEST, LONGEST = 7, 120  # tokens; the negative prompt has 6


@dataclass(frozen=True)
class Job:
    """`mode` None is a workflow without any of our nodes."""

    mode: str | None
    lora: tuple[str, float] | None
    width: int
    height: int
    tokens: int
    batch: int
    cfg: float
    seed: int
    steps: int = 3
    weight_dtype: str = "default"


def plan_laps(prompts: int, largest: int, seed: int) -> tuple[list[Job], list[Job]]:
    """In the second lap every other `fast` and `8bit` prompt has a new length, and the rest must repeat their bytes."""
    draw, count = random.Random(seed), (prompts + 1) // 2
    stretch = min(STRETCH, max(1, count // len(MODES)))
    first = []
    for index in range(count):
        width, height = (8 * draw.randint(max(2, largest // 32), largest // 8) for _ in range(2))
        model = MODES[index // stretch % len(MODES)], LORAS[index // stretch % len(LORAS)]
        tokens = draw.randint(SHORTEST, min(LONGEST, largest // 2))
        job = Job(*model, width, height, tokens, draw.choice((1, 1, 2, 3)), draw.choice((1.0, 4.0)), index)
        first.append(job if job.mode in STOCKS_BITS else _as_people_run_it(job, index // stretch, draw))
    second = [
        job if job.mode in STOCKS_BITS or index % 2 else replace(job, tokens=job.tokens + 1)
        for index, job in enumerate(first)
    ]
    return first, second[: prompts - count]


def _as_people_run_it(job: Job, stretch: int, draw: random.Random) -> Job:
    """A new strength at each prompt, and every other round of the modes in fp8.

    Jobs that are held to stock's bits get neither, since stock's own bits for a LoRA in fp8 depend on free VRAM.
    """
    lora = job.lora and (job.lora[0], round(job.lora[1] * draw.uniform(0.3, 1.2), 2))
    return replace(job, lora=lora, weight_dtype="fp8_e4m3fn" if stretch // len(MODES) % 2 else "default")


def plan_upsets(count: int) -> dict[int, str]:
    """What goes wrong in a lap of `count` prompts, by the index of the prompt that follows it."""
    gap = max(1, count // len(UPSETS))
    return dict(zip(range(gap // 3, count, gap), cycle(UPSETS)))
