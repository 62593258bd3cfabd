"""Weights uploaded while the card computes arrive whole, in a fixed amount of memory."""

import comfy.model_management
import pytest
import torch

from qwen_fast.kernels.formats import Weight
from qwen_fast.model_patch.linear import uploader

RING_BYTES = 2**22
DELAY = 20_000_000  # the card's cycles, and far longer than a copy takes
ROWS = [300, 300, 1200, 7, 1200, 3000, 300, 2500, 2500, 1200, 1, 4000] * 2  # of 1001 bytes, so the ring wraps unevenly


@pytest.fixture
def weight_uploader(monkeypatch):
    monkeypatch.setattr(comfy.model_management, "NUM_STREAMS", 2)
    monkeypatch.setattr(comfy.model_management, "MAX_PINNED_MEMORY", 2**30)
    monkeypatch.setattr(uploader, "RING_BYTES", RING_BYTES)
    torch.zeros(1, device="cuda").clone().cpu()  # loading a kernel later would wait for the card
    return uploader.WeightUploader(torch.device("cuda", torch.cuda.current_device()))


def weight(rows, bias=True):
    return Weight(torch.randint(256, (rows, 1001), dtype=torch.uint8), torch.randn(rows) if bias else None)


def assert_uploaded(got, sent):
    assert got.data.is_cuda
    assert torch.equal(got.data.cpu(), sent.data)
    assert got.bias is None if sent.bias is None else torch.equal(got.bias.cpu(), sent.bias)


def test_what_is_already_there_is_not_copied():
    there = weight(3)
    with uploader.WeightUploader(there.data.device).on_card(there) as got:
        assert got is there


def test_another_kind_of_device_gets_a_plain_copy():
    with uploader.WeightUploader(torch.device("meta")).on_card(weight(3)) as got:
        assert (got.data.is_meta, got.bias.is_meta) == (True, True)


@pytest.mark.gpu
@pytest.mark.parametrize("slow", ["products", "copies"])
@pytest.mark.parametrize("locked", [2**30, -1], ids=["default", "--disable-pinned-memory"])
def test_no_weight_is_read_early_or_overwritten(monkeypatch, weight_uploader, slow, locked):
    monkeypatch.setattr(comfy.model_management, "MAX_PINNED_MEMORY", locked)
    sent = [weight(rows) for rows in ROWS]
    read = [Weight(*(torch.zeros_like(part, device="cuda") for part in each[:2])) for each in sent]
    with weight_uploader.on_card(weight(1)):
        held = torch.cuda.memory_allocated()
    for each, out in zip(sent, read, strict=True):
        if slow == "copies":
            with torch.cuda.stream(weight_uploader._rings._stream):
                torch.cuda._sleep(DELAY)
        with weight_uploader.on_card(each) as got:
            torch.cuda._sleep(DELAY if slow == "products" else 0)
            out.data.copy_(got.data)
            out.bias.copy_(got.bias)
            assert got.data.data_ptr() % 16 == got.bias.data_ptr() % 16 == 0
            assert torch.cuda.memory_allocated() <= held
    for out, each in zip(read, sent, strict=True):
        assert_uploaded(out, each)
    del got
    weight_uploader.close()
    assert torch.cuda.memory_allocated() <= held - RING_BYTES


@pytest.mark.gpu
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(
    ("rows", "setting", "value", "rings"),
    [
        (10, "NUM_STREAMS", 2, 2),
        (10, "MAX_PINNED_MEMORY", -1, 1),
        (10, "NUM_STREAMS", 0, 0),
        (5000, "NUM_STREAMS", 2, 0),
    ],
    ids=["default", "--disable-pinned-memory", "--disable-async-offload", "larger than the ring"],
)
def test_rings_are_used_where_they_may_be(monkeypatch, weight_uploader, rows, setting, value, rings, bias):
    monkeypatch.setattr(comfy.model_management, setting, value)
    sent = weight(rows, bias)
    with weight_uploader.on_card(sent) as got:
        assert_uploaded(got, sent)
    assert (0 if weight_uploader._rings is None else 1 + (weight_uploader._rings._ram is not None)) == rings
