"""Our cache of the keys and values of 2.1's text and references."""

import comfy.model_management
import pytest
import torch
from kernel_cases import ON_GPU, error
from sampling import moded, states
from sampling21 import BLOCKS, model, sample, watched, with_cache

from qwen_fast.model_patch.qwen_image21 import prefix_cache
from qwen_fast.model_patch.runtime.state import find_state
from qwen_fast.model_patch.status import last_status


@pytest.fixture
def entries(monkeypatch):
    made, create = [], prefix_cache.Entry
    monkeypatch.setattr(prefix_cache, "Entry", lambda *args: made.append(create(*args)) or made[-1])
    return made


def test_cached_equals_recomputed_and_host_memory(ran):
    ours = moded(model())
    cached = sample(ours)
    assert torch.equal(sample(with_cache(ours, device="cpu")), cached)
    assert not ON_GPU or "host memory" in last_status(ours)["notes"][0]
    assert torch.equal(sample(with_cache(ours, device="off")), cached)
    assert states(ours)["prefix_cache"] == "off"
    ran(ours)


def test_a_cache_that_fits_nowhere_is_recomputed_and_says_so(monkeypatch):
    ours = moded(model())
    cached = sample(ours)
    monkeypatch.setattr(prefix_cache.PrefixCache, "_device_for", lambda *_: None)
    assert torch.equal(sample(ours), cached)
    assert "recomputed" in last_status(ours)["features"]["prefix_cache"]["reason"]


@pytest.mark.parametrize(("dtype", "share", "allowed"), [("int8", 1, 0.02), ("int4", 2, 0.2)])
def test_a_quantised_cache_is_smaller_and_close(entries, dtype, share, allowed):
    ours, sizes = moded(model()), []
    ours = watched(ours, lambda *_: sizes.append(entries[-1].data.numel()))
    full = sample(ours)
    assert 0 < error(sample(with_cache(ours, dtype=dtype)), full) < allowed
    assert sizes[6] == sizes[0] // share


@pytest.mark.parametrize(("levels", "allowed"), [(127, 0.008), (7, 0.15)])
def test_an_outlier_does_not_flatten_a_quantised_cache(levels, allowed):
    keys_values = torch.randn(2, 1, 50, 256, generator=torch.Generator().manual_seed(0))
    keys_values[..., 5::128] += 30
    entry = prefix_cache.Entry((1, 2, 1, 50, 2, 128), torch.float32, torch.device("cpu"), levels)
    entry.put(0, keys_values)
    assert error(entry.get(0, keys_values), keys_values) < allowed


def test_the_host_s_switch_and_reset_reach_our_cache(entries):
    ours = moded(model())
    network, cached = ours.model.diffusion_model, sample(ours)
    assert torch.equal(sample(watched(ours, lambda *_: network.reset_prefix_cache(True))), cached)
    assert len(entries) == 2 + 6
    assert torch.equal(sample(watched(ours, lambda *_: network.reset_prefix_cache(False))), cached)
    assert len(entries) == 2 + 6 + 1
    assert states(ours)["prefix_cache"] == "off"


def test_the_cache_owns_its_storage_and_ends_with_the_run(ran, entries):
    ours, first_seen = moded(model()), {}

    def inspect(args, output):
        scratch = find_state(ours.model.diffusion_model).arena._views.values()
        for entry in entries:
            for tensor in (entry.data, entry.table):
                assert tensor.untyped_storage().nbytes() == tensor.nbytes
                assert not any(0 <= tensor.data_ptr() - buffer.data_ptr() < buffer.nbytes for buffer in scratch)
            assert torch.equal(entry.data, first_seen.setdefault(id(entry), entry.data.clone()))

    sample(watched(ours, inspect), batch=2)
    ran(ours)
    assert sorted(kept.shape[2:4] for kept in first_seen.values()) == [(2, 4 + 12), (2, 7 + 12)]
    assert [entry.data.numel() for entry in entries] == [0, 0]


@pytest.mark.parametrize("stop", [comfy.model_management.InterruptProcessingException, ValueError])
def test_the_cache_is_freed_when_a_run_is_cancelled_or_fails(entries, stop):
    def fail(*_):
        raise stop

    with pytest.raises(stop):
        sample(watched(moded(model()), fail))
    assert [entry.data.numel() for entry in entries] == [0]


def test_batch_rows_have_their_own_prefix(ran):
    """Equal lengths make ComfyUI put both conditions in one batch."""
    stock = model()
    ours = moded(stock)
    assert error(sample(ours, tokens=4), sample(stock, tokens=4)) < (0.03 if ON_GPU else 1e-5)
    assert last_status(ours)["blocks"]["pack"] == 3 * BLOCKS
    ran(ours)


def test_references_are_computed_once_for_each_condition(ran):
    ours, calls = moded(model()), []
    sample(ours)
    with ours.model.diffusion_model.txt_in.register_forward_hook(lambda *_: calls.append(1)):
        sample(ours)
    assert len(calls) == 2
    ran(ours)
