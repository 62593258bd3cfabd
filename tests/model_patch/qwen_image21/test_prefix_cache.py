"""Our cache of the keys and values of 2.1's text and references."""

import comfy.model_management
import pytest
import torch
from kernel_cases import DEVICE, ON_GPU, error
from models21 import with_seeded_lora21
from offloading import DYNAMIC
from sampling import moded, states
from sampling21 import BLOCKS, EDIT, model, sample, watched, with_cache

from qwen_fast.model_patch.graphs import retained
from qwen_fast.model_patch.qwen_image21 import caching, prefix_cache
from qwen_fast.model_patch.qwen_image21.prefix_codec import PrefixCodec
from qwen_fast.model_patch.qwen_image21.prefix_store import PrefixStore
from qwen_fast.model_patch.runtime import placement
from qwen_fast.model_patch.runtime.state import find_state
from qwen_fast.model_patch.status import last_status

FILLED, KEPT = 4 * BLOCKS, 6 * BLOCKS  # block calls that read the cache, in three steps of two conditions


@pytest.fixture
def entries(monkeypatch):
    made, create = [], prefix_cache.Entry
    monkeypatch.setattr(prefix_cache, "Entry", lambda *args: made.append(create(*args)) or made[-1])
    return made


def reads(patcher):
    return last_status(patcher)["features"]["prefix_cache"]["calls"]


def held(entries):
    return sum(len(entry.store.card.tensors) + entry.store.ram_size for entry in entries)


def test_cached_equals_recomputed_and_host_memory(ran):
    ours = moded(model())
    cached, in_ram = sample(ours), with_cache(ours, device="cpu")
    for expected in (FILLED, KEPT):
        assert torch.equal(sample(in_ram), cached)
        assert (reads(ours), "host memory" in last_status(ours)["notes"][0]) == (expected, True)
    assert torch.equal(sample(with_cache(ours, device="off")), cached)
    assert states(ours)["prefix_cache"] == "off"
    ran(ours)


def test_a_prefix_is_not_kept_once_a_weight_has_changed_in_place():
    def scaled(patcher):
        patcher.model.diffusion_model.transformer_blocks[0].attn.to_v.weight[1:-1].mul_(4)
        return patcher

    ours = moded(model(disable_dynamic=True))
    sample(ours)
    assert torch.equal(sample(scaled(ours)), sample(moded(scaled(model(disable_dynamic=True)))))
    assert reads(ours) == FILLED


@pytest.mark.parametrize("in_ram", [0, 3, 4, 7])
def test_blocks_in_ram_come_back_as_they_were_written(in_ram):
    """On a card each copy lasts far longer than its launch, so a missing wait shows."""
    size, store = 2**26 if ON_GPU else 16, PrefixStore(DEVICE)
    for first in (1, 11):  # the second prefix reuses the memory of the first
        store.allocate(7, size, in_ram)
        assert (store.blocks_in_ram, len(store.card.tensors)) == (in_ram, 7 - in_ram + 2 * bool(in_ram))
        found = [store.write(block, lambda out, value=first + block: out.fill_(value)).aminmax() for block in range(7)]
        found += [store.read(block).aminmax() for _ in range(2) for block in range(7)]
        assert [tuple(map(int, ends)) for ends in found] == [(first + block,) * 2 for block in range(7)] * 3
        store.suspend()
    store.clear()


def test_the_next_block_in_ram_is_already_on_its_way(monkeypatch):
    store, copied = PrefixStore(DEVICE), []
    store.allocate(6, 16, 3)
    monkeypatch.setattr(store, "_copy", lambda slot, block, *_: copied.append(block) or setattr(slot, "block", block))
    assert [(store.read(block) is not None and copied[-1]) for block in range(6)] == [1, 3, 3, 5, 5, 1]
    assert len(copied) == 4


def test_the_cache_takes_what_the_weights_and_a_forward_leave(monkeypatch, entries, ran):
    ours = moded(seeded := model(blocks=6))
    expected, size = sample(ours), entries[0]._codec.size
    monkeypatch.setattr(caching, "working_memory", lambda *_: 10**6)
    weights = seeded.model_size() if DYNAMIC else 0
    monkeypatch.setattr(placement.memory, "reclaimable_vram", lambda _: weights + 10**6 + placement.MARGIN + 4 * size)
    comfy.model_management.unload_all_models()
    assert torch.equal(sample(ours), expected)
    assert (entries[2].store.blocks_in_ram, len(entries[2].store.card.tensors)) == (4, 4)
    ran(ours)


def test_a_cache_that_fits_nowhere_is_recomputed_and_says_so(monkeypatch):
    ours = moded(model())
    cached = sample(ours)
    monkeypatch.setattr(prefix_cache, "free_ram", lambda: 0)
    assert torch.equal(sample(with_cache(ours, device="cpu")), cached)
    assert "recomputed" in last_status(ours)["features"]["prefix_cache"]["reason"]


@pytest.mark.parametrize(("dtype", "bits", "allowed"), [("int8", 8, 0.02), ("int4", 4, 0.2)])
def test_a_quantised_cache_is_smaller_and_close(entries, dtype, bits, allowed):
    ours = moded(model())
    full = sample(ours)
    quantised = sample(with_cache(ours, dtype=dtype))
    assert 0 < error(quantised, full) < allowed
    values = entries[0]._codec.size // entries[0]._codec.dtype.itemsize
    assert entries[2]._codec.size == values * bits // 8 + values // 128 * 4
    assert torch.equal(sample(with_cache(ours, dtype=dtype, device="cpu")), quantised)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("precision", "allowed"), [("int8", 0.008), ("int4", 0.15)])
def test_an_outlier_does_not_flatten_a_quantised_cache(precision, allowed, dtype):
    keys_values = torch.randn(2, 1, 50, 256, generator=torch.Generator().manual_seed(0))
    keys_values[..., 5::128] += 30
    codec = PrefixCodec((2, 1, 50, 2, 128), dtype, precision)
    codec.encode(keys_values.to(dtype), stored := torch.empty(codec.size, dtype=torch.uint8))
    assert error(codec.decode(stored), keys_values) < allowed


def test_the_host_s_switch_and_reset_reach_our_cache(entries):
    ours = moded(model())
    network, cached = ours.model.diffusion_model, sample(ours)
    resets = watched(ours, lambda *_: network.reset_prefix_cache(True))
    for runs in (1, 2):
        assert torch.equal(sample(resets), cached)
        assert len(entries) == 2 + 6 * runs
    assert torch.equal(sample(watched(ours, lambda *_: network.reset_prefix_cache(False))), cached)
    assert len(entries) == 2 + 12 + 1
    assert states(ours)["prefix_cache"] == "off"


def test_the_cache_owns_its_storage_and_no_step_changes_it(ran, entries):
    ours, first_seen = moded(model()), {}

    def inspect(args, output):
        scratch = find_state(ours.model.diffusion_model).arena._views.values()
        for entry in entries:
            for tensor in (*entry.store.card.tensors, entry.table):
                assert not any(0 <= tensor.data_ptr() - buffer.data_ptr() < buffer.nbytes for buffer in scratch)
            stored = torch.stack(entry.store.card.tensors)
            assert torch.equal(stored, first_seen.setdefault(id(entry), stored))

    sample(watched(ours, inspect), batch=2)
    ran(ours)
    assert sorted(entry._codec.shape[1:3] for entry in entries) == [(2, 4 + 12), (2, 7 + 12)]


def test_it_is_kept_when_only_the_seed_changes(ran):
    expected, ours = sample(moded(with_seeded_lora21(model())), seed=2), moded(with_seeded_lora21(model()))
    sample(ours)
    assert reads(ours) == FILLED
    assert torch.equal(sample(ours, seed=2), expected)
    assert reads(ours) == KEPT
    ran(ours)


def other_picture():
    return {"references": EDIT["references"][::-1]}


def patched_in_place(ours):
    ours.add_patches({"diffusion_model.transformer_blocks.0.attn.to_k.weight": (torch.eye(256),)})
    return ours


CHANGES = {
    "text": (lambda base, ours: ours, {"text_seed": 1}),
    "length": (lambda base, ours: ours, {"tokens": 9}),
    "picture": (lambda base, ours: ours, {"prompt": other_picture()}),
    "batch": (lambda base, ours: ours, {"batch": 2}),
    "LoRA": (lambda base, ours: moded(with_seeded_lora21(base, seed=1)), {}),
    "second LoRA": (lambda base, ours: with_seeded_lora21(ours, seed=1), {}),
    "no LoRA": (lambda base, ours: moded(base), {}),
    "strength": (lambda base, ours: moded(with_seeded_lora21(base, 0.5)), {}),
    "mode": (lambda base, ours: moded(ours, "8bit"), {}),
    "cache setting": (lambda base, ours: with_cache(ours, dtype="int4"), {}),
    "patched in place": (lambda base, ours: patched_in_place(ours), {}),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_kept_prefix_is_never_stale(name):
    change, job = CHANGES[name]

    def started():
        base = model(format="int8_convrot") if ON_GPU else model()
        return base, moded(with_seeded_lora21(base))

    expected, (base, ours) = sample(change(*started()), **job), started()
    sample(ours)
    sample(ours)
    assert reads(ours) == KEPT
    assert torch.equal(sample(changed := change(base, ours), **job), expected)
    assert reads(changed) == (FILLED + BLOCKS if name in ("text", "length") else FILLED)  # the negative is the same


def test_a_reference_that_differs_in_one_value_is_computed_anew():
    first, second = (prefix_cache.Condition((1,), (2,), [torch.ones(3), torch.ones(2, 4)]) for _ in range(2))
    assert first.matches(second)
    second.tensors[1][1, 2] += 2**-20
    assert not first.matches(second)


@pytest.mark.parametrize("layer", ["txt_in.in_layer", "transformer_blocks.0.attn.to_k"])
def test_nothing_is_kept_that_another_pack_s_code_had_a_hand_in(layer):
    def run(patcher, factor):
        module = patcher.model.diffusion_model.get_submodule(layer)
        with module.register_forward_hook(lambda module, args, out: out.roll(factor, -1)):
            return sample(patcher)

    expected, ours = run(moded(model()), 2), moded(model())
    plain = sample(ours)
    run(ours, 1)
    assert torch.equal(run(ours, 2), expected)
    assert torch.equal(sample(ours), plain)
    assert reads(ours) == FILLED


@pytest.mark.parametrize("pressure", ["unload", "RAM", "VRAM", "exact"])
def test_its_memory_is_freed(monkeypatch, entries, pressure):
    ours = with_cache(moded(model()), device="cpu")
    expected = sample(ours)
    assert held(entries)
    if pressure == "unload":
        comfy.model_management.unload_all_models()
    elif pressure == "exact":
        sample(moded(ours, "exact"))
    else:
        monkeypatch.setattr(
            *((prefix_cache, "free_ram") if pressure == "RAM" else (retained, "free_memory")), lambda *_: 0
        )
        sample(ours)
        monkeypatch.undo()
    assert not any(entry.store.card.tensors for entry in entries)
    assert pressure == "VRAM" or not held(entries)
    assert torch.equal(sample(ours), expected)
    assert reads(ours) == FILLED


@pytest.mark.gpu
@pytest.mark.skipif(not DYNAMIC, reason="needs dynamic VRAM")
def test_dynamic_vram_takes_it_back_between_runs(entries):
    ours, prompt = moded(model()), {"references": [(1024, 1024)]}
    expected = sample(ours, prompt)
    assert torch.equal(sample(ours, prompt), expected)
    assert reads(ours) == KEPT
    for entry in entries:
        assert entry.store.card._buffer.pages._range.free_memory(2**40) > 0
    assert torch.equal(sample(ours, prompt), expected)
    assert reads(ours) == FILLED


def test_a_prefix_in_ram_outlasts_its_slots_on_the_card(entries):
    ours = with_cache(moded(model()), device="cpu")
    expected = sample(ours)
    for entry in entries:
        entry.store.card.clear()
    assert torch.equal(sample(ours), expected)
    assert reads(ours) == KEPT


@pytest.mark.parametrize("stop", [comfy.model_management.InterruptProcessingException, ValueError])
def test_a_half_filled_prefix_is_not_kept(monkeypatch, stop):
    expected, ours, put = sample(moded(model())), moded(model()), prefix_cache.Entry.put

    def failing(entry, block, keys_values):
        if block == 1:
            raise stop
        return put(entry, block, keys_values)

    with monkeypatch.context() as patched:
        patched.setattr(prefix_cache.Entry, "put", failing)
        with pytest.raises(stop):
            sample(ours)
    assert torch.equal(sample(ours), expected)
    assert reads(ours) == FILLED


def test_stock_sets_up_no_cache_of_its_own_unless_it_has_to_run(monkeypatch):
    """For the ComfyUIs whose cache is a writable model, which they ask for before the first step."""
    ours, answers, devices = moded(model()), [], []
    if not hasattr(ours.model, "get_writable_model"):
        monkeypatch.setattr(type(ours.model), "get_writable_model", lambda *_: "a cache", raising=False)
    monkeypatch.setattr(caching.prefix, "_is_writable", lambda patcher: True)
    sample(watched(ours, lambda *_: answers.append(ours.model.get_writable_model({}, (1, 64, 4, 6), {}, DEVICE))))
    assert set(answers) == {None}
    assert "get_writable_model" not in vars(ours.model)

    def hook(args):
        devices.append(args["transformer_options"]["qwen_image21_cache"]["device"])
        return args

    ours.set_model_patch(hook, "single_block")
    sample(ours)
    assert set(devices) == {"cpu"}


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
