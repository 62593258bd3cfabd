"""What our 2.1 loop does around its blocks: replacements, prefetching, and pausing the host's memory compiler."""

from contextlib import contextmanager

import comfy.model_prefetch
import comfy.ops
import nodes
import pytest
import torch
from comparing import DTYPE, assert_differs, assert_stock_ran, narrow
from host_changes import as_comfyuis_own
from kernel_cases import error
from models21 import seeded_conditioning21, seeded_latent21, seeded_model21, source, with_seeded_lora21
from offloading import DYNAMIC, room_for
from sampling import HALF, NATIVE, assert_fast_path, moded, states
from sampling import sample as sample20
from sampling21 import with_cache

from qwen_fast.model_patch.graphs.arena import Arena
from qwen_fast.model_patch.status import last_status

BLOCKS, STEPS = 3, 3
CLOSE = 0.03 if NATIVE else 1e-5
needs_dynamic_vram = pytest.mark.skipif(not DYNAMIC, reason="only dynamic VRAM prefetches")


def model():
    return seeded_model21(BLOCKS, **{"dtype": HALF} | DTYPE)


def sample(patcher):
    prompt, latent = seeded_conditioning21(7, references=[(64, 32)]), seeded_latent21(96, 64, batch=2)
    return nodes.common_ksampler(patcher, 1, STEPS, 1.0, "euler", "simple", prompt, prompt, latent)[0]["samples"]


def replaced(patcher, replacement, index=1):
    patched = patcher.clone()
    patched.set_model_patch_replace(replacement, "dit", "single_block", index)
    return patched


def like_the_fun_controlnet(patcher):
    """Runs a block of its own beside the model's, and adds the result in place."""
    block = patcher.model.diffusion_model.transformer_blocks[0]

    def replacement(args, extra):
        stream, out = args["img"].flip(-1), extra["original_block"](args)
        shared = (args[name] for name in ("mod", "pe", "attn_fn", "prefix_len", "transformer_options"))
        out["img"].add_(block(stream, *shared))
        return out

    return replacement


def calls_the_block_twice(args, extra):
    first = extra["original_block"](args | {"img": -args["img"]})["img"]
    return {"img": extra["original_block"](args)["img"] + first}


def relies_on_the_block_working_in_place(args, extra):
    extra["original_block"](args)
    return {"img": -args["img"]}


def changes_the_prefix_at_each_step(args, extra):
    args["img"][:, : args["prefix_len"]] += 10 * args["vec"][0]
    return extra["original_block"](args)


REPLACEMENTS = {
    "controlnet": like_the_fun_controlnet,
    "twice": lambda _: calls_the_block_twice,
    "in place": lambda _: relies_on_the_block_working_in_place,
    "prefix": lambda _: changes_the_prefix_at_each_step,
}


@pytest.mark.parametrize("name", REPLACEMENTS)
def test_a_block_replacement_runs_in_our_loop(name):
    stock = model()
    plain, patched = sample(moded(stock)), replaced(stock, REPLACEMENTS[name](stock), 0 if name == "prefix" else 1)
    expected, ours = sample(patched), moded(patched)
    assert_differs(expected, plain)
    assert error(sample(ours), expected) < CLOSE
    assert_fast_path(ours)
    assert states(ours)["prefix_cache"] == "off"


def test_a_replacement_that_changes_the_positions_gets_stock_s_block():
    stock = model()
    patched = replaced(stock, lambda args, extra: extra["original_block"](args | {"pe": 2 * args["pe"]}))
    expected, ours = sample(patched), moded(patched)
    assert error(sample(stock), expected) > 1e-3
    assert error(sample(ours), expected) < CLOSE
    assert last_status(ours)["blocks"] == {"pack": STEPS * (BLOCKS - 1), "stock": STEPS}


def test_a_host_that_gives_replacements_other_arguments_runs_stock(monkeypatch):
    network = source.QwenImage21Transformer2DModel
    forward, idle = network._forward, {"original_block": lambda given: {"img": given["img"]}}

    def newer(self, *args, **kwargs):
        *inputs, options = args
        known = options["patches_replace"]["dit"]
        changed = {place: lambda given, _, known=known[place]: known(given, idle) for place in known}
        return forward(self, *inputs, options | {"patches_replace": {"dit": changed}}, **kwargs)

    monkeypatch.setattr(network, "_forward", as_comfyuis_own(newer, vars(source)))
    patched = replaced(model(), calls_the_block_twice)
    ours = moded(patched)
    assert torch.equal(sample(ours), sample(patched))
    assert_stock_ran(ours, "first-use check")


@pytest.mark.parametrize(("build", "run"), [(model, sample), (narrow, sample20)], ids=["2.1", "20B"])
def test_the_host_s_record_of_allocations_is_paused_or_stock_runs(monkeypatch, build, run):
    pauses, taken, take = [], [], Arena.take

    @contextmanager
    def pause():
        pauses.append(None)
        yield
        pauses.pop()

    ours = moded(build())
    monkeypatch.setattr(comfy.model_prefetch, "malloc_graph_begin", print, raising=False)
    monkeypatch.delattr(comfy.model_prefetch, "pause_malloc_graph", raising=False)
    run(with_cache(ours, device="off"))  # stock's own 2.1 pauses the record to fill its cache
    assert_stock_ran(ours, "records allocations")
    monkeypatch.setattr(comfy.model_prefetch, "pause_malloc_graph", pause, raising=False)
    monkeypatch.setattr(Arena, "take", lambda *args: taken.append(bool(pauses)) or take(*args))
    run(ours)
    assert_fast_path(ours)
    assert set(taken) == {True}
    assert pauses == []


@pytest.fixture
def transfers(monkeypatch):
    """The groups of more than one layer that ComfyUI is asked to bring to the card."""
    groups, cast = [], comfy.ops.cast_modules_with_vbar

    def counted(layers, *args, **kwargs):
        if len(layers) > 1:
            groups.append(layers)
        return cast(layers, *args, **kwargs)

    monkeypatch.setattr(comfy.ops, "cast_modules_with_vbar", counted)
    return groups


def half_prefetched(groups):
    return [layer for group in groups for layer in group if hasattr(layer, "_prefetch")]


@pytest.mark.gpu
@needs_dynamic_vram
@pytest.mark.parametrize("mode", ["fast", "8bit"])
def test_without_graphs_streamed_blocks_are_prefetched_and_give_the_same_bits(transfers, mode):
    def after_the_first_use_check(patcher):
        """In that, ComfyUI's own loop prefetches."""
        first = sample(patcher)
        transfers.clear()
        assert torch.equal(sample(patcher), first)
        return first

    resident = moded(with_seeded_lora21(model()), mode)
    expected = after_the_first_use_check(resident)
    assert_fast_path(resident)
    assert transfers == []
    with room_for(0.5):
        ours = moded(with_seeded_lora21(model()), mode, cuda_graphs=False)
        assert torch.equal(after_the_first_use_check(ours), expected)
    assert last_status(ours)["blocks"] == {"pack": STEPS * BLOCKS, "stock": 0}
    assert transfers
    kinds = {type(layer).__name__ for group in transfers for layer in group}
    assert kinds == {"Linear" if mode == "fast" else "QuantizedCopy"}
    assert half_prefetched(transfers) == []


@pytest.mark.gpu
@needs_dynamic_vram
@pytest.mark.parametrize("step", ["cast_modules_with_vbar", "resolve_cast_module_with_vbar"])
def test_an_error_leaves_nothing_prefetched(transfers, step):
    with room_for(0.5):
        ours, original = moded(model(), cuda_graphs=False), getattr(comfy.ops, step)
        expected = sample(ours)
        transfers.clear()

        def failing(*args, **kwargs):
            result = original(*args, **kwargs)
            if transfers:
                raise torch.OutOfMemoryError
            return result

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(comfy.ops, step, failing)
            with pytest.raises(torch.OutOfMemoryError):
                sample(ours)
        assert half_prefetched(transfers) == []
        assert torch.equal(sample(ours), expected)
