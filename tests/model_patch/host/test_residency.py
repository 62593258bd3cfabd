import comfy.ops
import pytest
import torch
from stand_ins import AddressRange

from qwen_fast.model_patch.host import overrides
from qwen_fast.model_patch.host.residency import Pinned, WeightSource, is_streamed, left_unloaded

CPU = torch.device("cpu")


@pytest.fixture
def layers():
    made = [comfy.ops.manual_cast.Linear(4, 4) for _ in range(3)]
    for layer in made:
        layer.weight, layer.bias = torch.nn.Parameter(torch.ones(4, 4)), torch.nn.Parameter(torch.ones(4))
    return made


@pytest.fixture
def pages(layers):
    pages = AddressRange()
    for layer in layers:
        pages.hold(layer, loaded=True)
    return pages


def look(layers, device=CPU):
    with Pinned([WeightSource(layer) for layer in layers], device) as pinned:
        return pinned.addresses, pinned.streamed


def test_pages_stay_pinned_for_the_block_and_no_longer(layers, pages):
    with Pinned([WeightSource(layer) for layer in layers], CPU) as pinned:
        assert (pinned.addresses, pages.pins) == ((0, 1, 2), 3)
    assert pages.pins == 0


def test_evicted_pages_give_no_address_until_every_layer_is_loaded_again(layers, pages):
    pages.evict()
    for layer in layers:
        assert look(layers) == (None, False)
        pages.load(layer)
    assert look(layers) == ((0, 1, 2), False)
    assert pages.pins == 0


def test_a_layer_without_room_streams(layers, pages):
    pages.limit = 2
    assert look(layers) == (None, True)
    assert [is_streamed([WeightSource(layer)], CPU) for layer in layers] == [False, False, True]
    assert pages.pins == 0


def test_so_it_does_behind_one_that_is_not_loaded_yet(layers, pages):
    pages.evict()
    pages.limit = 2
    assert look(layers) == (None, True)


def test_a_patched_layer_that_a_check_loads_is_loaded_again(layers, pages):
    pages.evict()
    pages.load(layers[0])
    layers[0].weight_lowvram_function = layers[1].weight_lowvram_function = torch.neg
    with left_unloaded(layers, CPU):
        for layer in layers:
            pages.load(layer)
    assert [look([layer])[0] for layer in layers] == [(0,), None, (2,)]


def test_a_layer_that_is_patched_at_each_call_gives_no_address(layers):
    layers[1].weight_function = [torch.neg]
    assert look(layers) == (None, True)


def test_without_dynamic_vram_the_addresses_are_the_tensors(layers):
    assert look(layers[:1]) == ((layers[0].weight.data_ptr(), layers[0].bias.data_ptr()), False)
    assert look(layers, torch.device("cuda", 0)) == (None, True)


def test_a_layer_is_off_the_card_until_it_is_brought_back_or_the_block_ends(layers, pages):
    def streamed():
        return [is_streamed([WeightSource(layer)], CPU) for layer in layers]

    with overrides.off_card(layers[:2]) as allow_on_card:
        assert streamed() == [True, True, False]
        allow_on_card(layers[0])
        assert streamed() == [False, True, False]
    assert streamed() == [False] * 3
