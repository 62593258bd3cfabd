"""The addresses that dynamic VRAM gives out. A CPU has none, so a stand-in gives them in ComfyUI's order."""

from itertools import pairwise

import pytest
from sampling import model
from stand_ins import AddressRange

from qwen_fast.model_patch.host.loader import addresses
from qwen_fast.model_patch.host.loader.addresses import Addresses
from qwen_fast.model_patch.host.loader.contract import UnknownLoaderError
from qwen_fast.model_patch.linear.formats.protocol import Role
from qwen_fast.model_patch.qwen_image import QwenImage


@pytest.fixture
def staged():
    """The patcher, its address range, and the layers of its blocks with modulation last."""
    patcher, pages = model(3, disable_dynamic=True), AddressRange()
    for *_, size, _, layer, _ in sorted(patcher._load_list(for_dynamic=True, default_device=patcher.load_device)):
        pages.hold(layer, loaded=True, size=size + 1)
    network = patcher.model.diffusion_model
    roles = sorted(QwenImage.roles(network), key=lambda named: named[1] is Role.MODULATION)
    return patcher, pages, [network.get_submodule(name) for name, _ in roles]


def places(patcher):
    return {layer: layer._v[1:] for layer in patcher.model.modules() if hasattr(layer, "_v")}


def end(places):
    return max(address + size for address, size in places.values())


def test_the_blocks_come_in_order_within_comfyui_s_range_and_go_back(staged):
    patcher, _, layers = staged
    stocks = places(patcher)
    with Addresses(patcher).rearranged(layers):
        ours = places(patcher)
    in_order = sorted(ours, key=ours.get)
    assert in_order[-len(layers) :] == layers
    assert all(sum(ours[one]) <= ours[other][0] for one, other in pairwise(in_order))
    assert end(ours) < end(stocks) + 4096
    assert places(patcher) == stocks != ours


def test_room_is_claimed_from_the_lowest_address_up_and_nothing_stays_pinned(staged, monkeypatch):
    patcher, pages, layers = staged
    faults, fault = [], pages.fault
    monkeypatch.setattr(addresses, "CLAIM_STEP", 2**16)
    monkeypatch.setattr(pages, "fault", lambda *place: faults.append(place) or fault(*place))
    ours = Addresses(patcher)
    with ours.rearranged(layers):
        first, pages.limit = layers[0]._v[1], layers[12]._v[1]
        ours.claim(layers)
    assert [start for start, _ in faults] == list(range(first, pages.limit + 1, 2**16))
    assert pages.pins == 0


def test_no_layer_takes_another_s_pages_for_its_own(staged):
    patcher, _, layers = staged
    with Addresses(patcher).rearranged(layers):
        assert {layer._v_signature for layer in places(patcher)} == {None}
        layers[0]._v[0].load(layers[0])
    assert {layer._v_signature for layer in places(patcher)} == {None}


def stock_runs(patcher, pages, layers):
    pages.load(layers[-1])


def another_clone_loads(patcher, pages, layers):
    patcher.model.current_weight_patches_uuid = object()


def the_order_changes(patcher, pages, layers):
    layers.reverse()


@pytest.mark.parametrize("between", [None, stock_runs, another_clone_loads, the_order_changes])
def test_the_next_run_finds_its_weights_unless_something_came_between(staged, between):
    patcher, pages, layers = staged
    first = layers[0]
    with Addresses(patcher).rearranged(layers):
        pages.load(first)
    if between:
        between(*staged)
    with Addresses(patcher).rearranged(layers):
        assert (first._v_signature is None) == bool(between)


def test_a_fetch_that_an_error_cut_short_is_undone_at_our_addresses(staged):
    """ComfyUI removes its mark only when a fetch succeeds, and reads a marked layer from where that one went."""
    patcher, pages, layers = staged
    layer = layers[0]
    with Addresses(patcher).rearranged(layers):
        layer._prefetch = {"signature": pages.fault(*layer._v[1:])}
        pages.load(layer)
    assert (hasattr(layer, "_prefetch"), pages.pins) == (False, 0)
    with Addresses(patcher).rearranged(layers):
        assert layer._v_signature is None


def test_layers_with_state_that_we_do_not_know_are_not_moved(staged):
    patcher, _, layers = staged
    stocks, layers[0]._v_generation = places(patcher), 1
    with pytest.raises(UnknownLoaderError, match="_v_generation"), Addresses(patcher).rearranged(layers):
        pass
    assert places(patcher) == stocks
