"""The choice among tiles, with times that are made up, and once for real."""

import pytest
import torch
from kernel_cases import DEVICE

from qwen_fast.kernels import compiling, tuning
from qwen_fast.kernels.backend import KernelError, card
from qwen_fast.kernels.cards import SMALL, Card

USUAL, WIDE, TALL, DEEP = SMALL


def tuned(monkeypatch, times, wrong=None, unbuildable=None):
    class BlockMatmuls:
        arg_names = ("TILE",)  # it also stands in for the kernel

        def __init__(self, device, dtype, lora):
            pass

        def sample(self, tile):
            if compiling.queue_if_compile_only(self, (), (tile,), {}):
                return None
            if tile == unbuildable:
                raise KernelError("OutOfResources")
            return torch.tensor(tile == wrong)

    monkeypatch.setattr(tuning, "BlockMatmuls", BlockMatmuls)
    monkeypatch.setattr(tuning, "card", lambda device: Card((8, 9), 128))
    monkeypatch.setattr(tuning, "milliseconds", lambda matmuls, tile: times[SMALL.index(tile)])
    return tuning.tune(torch.device("cpu"), torch.bfloat16, False)


@pytest.mark.parametrize(
    ("times", "conditions", "expected"),
    [
        ((10, 9, 8, 11), {}, TALL),
        ((10, 9.9, 12, 11), {}, USUAL),
        ((10, 9, 8, 11), {"wrong": TALL}, WIDE),
        ((10, 9, 8, 11), {"unbuildable": TALL}, WIDE),
    ],
    ids=["fastest", "within noise", "other bytes", "does not build"],
)
def test_only_a_clearly_faster_tile_with_the_same_bytes_wins(monkeypatch, times, conditions, expected):
    assert tuned(monkeypatch, times, **conditions) == expected


@pytest.mark.gpu
def test_tuning_on_the_card_compiles_all_tiles_together_and_leaves_the_random_state_alone(monkeypatch):
    before, groups, build = torch.cuda.get_rng_state(DEVICE), [], compiling._build
    monkeypatch.setattr(compiling, "_build", lambda device, *builds: groups.append(builds) or build(device, *builds))
    assert tuning.tune(DEVICE, torch.bfloat16, False) in card(DEVICE).kind.tiles
    assert len(groups) == 1 + len(card(DEVICE).kind.tiles)  # the first starts Triton's driver
    assert torch.equal(torch.cuda.get_rng_state(DEVICE), before)
