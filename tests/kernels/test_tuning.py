"""The choice among tiles, with times that are made up, and once for real."""

from types import SimpleNamespace

import pytest
import torch
from kernel_cases import DEVICE

from qwen_fast.kernels import tuning
from qwen_fast.kernels.backend import KernelError, card
from qwen_fast.kernels.cards import SMALL, Card

USUAL, WIDE, TALL, DEEP = SMALL


def tuned(monkeypatch, times, with_lora=None, wrong=(), unbuildable=(), compile_seconds=1):
    """Returns the result, and the seconds that it took on a clock that only compiling moves."""
    clock = SimpleNamespace(now=0)

    class BlockMatmuls:
        def __init__(self, device, dtype, lora):
            self.lora, self.times = lora, dict(zip(SMALL, with_lora or times if lora else times, strict=True))

        def sample(self, tile):
            clock.now += compile_seconds
            if tile in unbuildable:
                raise KernelError("OutOfResources")
            return torch.tensor((tile, self.lora) in wrong)

    monkeypatch.setattr(tuning, "BlockMatmuls", BlockMatmuls)
    monkeypatch.setattr(tuning, "card", lambda device: Card((8, 9), 128))
    monkeypatch.setattr(tuning, "milliseconds", lambda matmuls, tile: matmuls.times[tile])
    monkeypatch.setattr(tuning, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return tuning.tune(DEVICE, torch.bfloat16), clock.now


@pytest.mark.parametrize(
    ("times", "conditions", "expected"),
    [
        ((10, 9, 8, 11), {}, (TALL, TALL)),
        ((10, 9.9, 12, 11), {}, (USUAL, USUAL)),
        ((10, 9, 8, 11), {"with_lora": (10, 9, 12, 11)}, (TALL, USUAL)),
        ((10, 9, 8, 11), {"wrong": [(TALL, False)]}, (WIDE, WIDE)),
        ((10, 9, 8, 11), {"wrong": [(TALL, True)]}, (TALL, USUAL)),
        ((10, 9, 8, 11), {"unbuildable": [TALL]}, (WIDE, WIDE)),
    ],
    ids=["fastest", "within noise", "slower with a LoRA", "other bytes", "other bytes with a LoRA", "does not build"],
)
def test_only_a_clearly_faster_tile_with_the_same_bytes_wins(monkeypatch, times, conditions, expected):
    assert tuned(monkeypatch, times, **conditions)[0] == expected


@pytest.mark.parametrize(("seconds", "plain"), [(1.4, DEEP), (2, TALL), (3, WIDE), (7, USUAL)])
def test_a_slow_compiler_gets_fewer_tiles_and_not_more_time(monkeypatch, seconds, plain):
    result, taken = tuned(monkeypatch, (10, 9, 8, 7), compile_seconds=seconds)
    assert result.plain == plain
    assert taken <= tuning.SECONDS


@pytest.mark.gpu
def test_tuning_on_the_card_leaves_the_random_state_alone():
    before = torch.cuda.get_rng_state(DEVICE)
    assert set(tuning.tune(DEVICE, torch.bfloat16)) <= set(card(DEVICE).kind.tiles)
    assert torch.equal(torch.cuda.get_rng_state(DEVICE), before)
