"""Blocks that stream go through slots: they replay graphs, and give the bytes of resident ones."""

from contextlib import contextmanager
from itertools import pairwise

import comfy.model_management
import comfy.ops
import comfy.pinned_memory
import comfy.sd
import nodes
import pytest
import torch
from kernel_cases import ON_GPU
from models21 import seeded_conditioning21, seeded_latent21, seeded_model21, with_seeded_lora21
from offloading import DYNAMIC, room_for
from sampling import BRIEF, HALF, HEADS, assert_fast_path, moded, model, sample

from qwen_fast.model_patch.host import memory
from qwen_fast.model_patch.host.residency import Pinned
from qwen_fast.model_patch.linear import lora_factors, slots
from qwen_fast.model_patch.runtime import blocks
from qwen_fast.model_patch.runtime.state import find_state
from qwen_fast.model_patch.status import last_status
from qwen_fast.tools.seeded import ATTENTION, MLP, seeded_lora

pytestmark = pytest.mark.kernels
on_a_card = [pytest.mark.gpu, pytest.mark.skipif(not DYNAMIC, reason="needs dynamic VRAM")]
BLOCKS = 7 if ON_GPU else 2
DELAY = 5_000_000  # the card's cycles, and far longer than a narrow block or its copy takes


@pytest.fixture(autouse=True)
def _a_small_card(monkeypatch):
    monkeypatch.setattr(memory, "vram_budget", lambda device: 2**30)
    if not ON_GPU:
        monkeypatch.setattr(slots, "SLOTS", 1)  # so that two blocks share one


def elsewhere(sources, device):
    has_linears = any(hasattr(source.layer, "in_features") for source in sources)
    return Pinned(sources, torch.device("meta") if has_linears else device)


@contextmanager
def streaming(share=0.3):
    """On a CPU every weight is where the model computes, so there the blocks are only said to stream."""
    with pytest.MonkeyPatch.context() as patch, room_for(share if ON_GPU else 2):
        if not ON_GPU:
            patch.setattr(blocks, "Pinned", elsewhere)
        yield


def load(family, file, strength=1.0):
    if family == "2.1":
        return with_seeded_lora21(seeded_model21(BLOCKS, HEADS, format=file, dtype=HALF), strength, size=0.3)
    return tuned(model(BLOCKS, format=file), strength)


def tuned(patcher, strength, seed=0):
    lora = seeded_lora(BLOCKS, HEADS, targets=ATTENTION + MLP, size=0.3, seed=seed)
    return comfy.sd.load_lora_for_models(patcher, None, lora, strength, 0)[0]


def run(family, patcher):
    if family == "20B":
        return sample(patcher, **BRIEF)
    prompt, latent = seeded_conditioning21(5, references=[(32, 32)]), seeded_latent21(64, 32)
    return nodes.common_ksampler(patcher, 1, 3, 1.0, "euler", "simple", prompt, prompt, latent)[0]["samples"]


def assert_in_slots(patcher):
    assert_fast_path(patcher)
    assert last_status(patcher)["features"]["streaming"]["calls"] > 0
    assert last_status(patcher)["streamed_bytes"] > 0


CASES = [
    ("20B", "fp8", "fast"),
    ("2.1", "int8_convrot", "fast"),
    *(
        pytest.param(*case, marks=on_a_card)
        for case in [
            ("20B", "bf16", "exact"),
            ("20B", "bf16", "fast"),
            ("20B", "bf16", "8bit"),
            ("20B", "fp8", "8bit"),
            ("20B", "fp8_scaled", "fast"),
            ("20B", "int8_convrot", "fast"),
            ("20B", "nvfp4", "8bit"),
            ("2.1", "bf16", "8bit"),
            ("2.1", "convrot_w4a4", "fast"),
        ]
    ),
]


@pytest.mark.parametrize(("family", "file", "mode"), CASES)
def test_a_streamed_run_replays_and_has_the_bytes_of_a_resident_one(family, file, mode):
    resident = moded(load(family, file), mode)
    expected = [run(family, resident) for _ in range(1 + ON_GPU)][-1]
    assert "streaming" not in last_status(resident)["features"]
    with streaming():
        ours = moded(load(family, file), mode)
        for _ in range(1 + ON_GPU):
            assert torch.equal(run(family, ours), expected)
    assert_in_slots(ours)
    assert comfy.model_management.get_offload_stream.__module__ == "comfy.model_management"
    if ON_GPU:
        assert last_status(ours)["graphs"] == {"captures": 0, "replays": 3 * BLOCKS}


class TestOnACard:
    pytestmark = on_a_card

    @pytest.mark.parametrize("slow", ["products", "copies"])
    def test_no_slot_is_read_early_or_overwritten(self, monkeypatch, slow):
        expected, holding, weight = run("20B", moded(load("20B", "fp8"))), slots.Slots.holding, slots._Packer.weight

        @contextmanager
        def slow_products(*args):
            with holding(*args):
                torch.cuda._sleep(10 * DELAY)
                yield

        if slow == "products":
            monkeypatch.setattr(slots.Slots, "holding", slow_products)
        else:
            monkeypatch.setattr(slots._Packer, "weight", lambda *args: torch.cuda._sleep(DELAY) or weight(*args))
        with streaming(0):
            ours = moded(load("20B", "fp8"))
            assert torch.equal(run("20B", ours), expected)
        assert_in_slots(ours)

    def test_a_layer_that_streams_between_slots_is_not_overwritten(self, monkeypatch):
        """Under a block replacement, ComfyUI's own modulation layers run before each block."""

        def replaced():
            patcher = moded(load("20B", "fp8"))
            patcher.set_model_patch_replace(lambda args, extra: extra["original_block"](args), "dit", "double_block", 0)
            return patcher

        def late(*args, **kwargs):
            torch.cuda._sleep(10 * DELAY)
            return linear(*args, **kwargs)

        expected, linear = run("20B", replaced()), torch.nn.functional.linear
        monkeypatch.setattr(torch.nn.functional, "linear", late)
        with streaming(0):
            ours = replaced()
            assert torch.equal(run("20B", ours), expected)
        assert_in_slots(ours)

    def test_lora_factors_that_stay_in_ram_travel_with_their_block(self, monkeypatch):
        expected = run("20B", moded(load("20B", "fp8")))
        monkeypatch.setattr(lora_factors, "LARGEST_SHARE", 2**50)
        ours = moded(load("20B", "fp8"))
        assert torch.equal(run("20B", ours), expected)
        assert_in_slots(ours)

    @pytest.mark.parametrize("error", [torch.OutOfMemoryError, comfy.model_management.InterruptProcessingException])
    def test_after_an_error_in_mid_stream_the_next_prompt_is_right_with_any_lora(self, monkeypatch, error):
        changes = [(1.0, 0), (-0.5, 0), (1.0, 1)]
        expected = [run("20B", moded(tuned(model(BLOCKS, format="fp8"), *change))) for change in changes]
        with streaming():
            plain, fetches, cast = model(BLOCKS, format="fp8"), [], comfy.ops.resolve_cast_module_with_vbar
            run("20B", moded(tuned(plain, *changes[0])))

            def failing(*args, **kwargs):
                fetches.append(None)
                if len(fetches) == 100:
                    raise error
                return cast(*args, **kwargs)

            with monkeypatch.context() as patch:
                patch.setattr(comfy.ops, "resolve_cast_module_with_vbar", failing)
                with pytest.raises(error):
                    run("20B", moded(tuned(plain, *changes[0])))
            for change, result in zip(changes, expected, strict=True):
                ours = moded(tuned(plain, *change))
                assert torch.equal(run("20B", ours), result)
                assert_in_slots(ours)

    def test_the_blocks_that_stream_lie_among_the_others_and_take_the_slots_in_turn(self, monkeypatch):
        taken, holding = {}, slots.Slots.holding

        @contextmanager
        def noting(self, number, *args):
            with holding(self, number, *args):
                taken[number] = self.addresses[0]
                yield

        monkeypatch.setattr(slots.Slots, "holding", noting)
        with streaming(0.5):
            run("20B", moded(load("20B", "fp8")))
        numbers = sorted(taken)
        assert 2 <= len(numbers) <= 4
        assert numbers[-1] - numbers[0] >= len(numbers)
        assert all(taken[one] != taken[other] for one, other in pairwise(numbers))

    @pytest.mark.parametrize("slow", [False, True])
    def test_blocks_that_were_evicted_replay_as_they_come_back(self, monkeypatch, slow):
        ours, cast = moded(load("20B", "fp8")), comfy.ops.cast_modules_with_vbar
        expected = [run("20B", ours) for _ in range(2)][-1]
        assert last_status(ours)["streamed_bytes"] == 0
        ours.model.dynamic_vbars[ours.load_device].free_memory(2**40)
        if slow:
            monkeypatch.setattr(
                comfy.ops, "cast_modules_with_vbar", lambda *args: torch.cuda._sleep(DELAY) or cast(*args)
            )
        assert torch.equal(run("20B", ours), expected)
        assert last_status(ours)["streamed_bytes"] > 0
        assert last_status(ours)["graphs"] == {"captures": 0, "replays": 3 * BLOCKS}

    def test_modulation_that_stays_off_the_card_takes_no_locked_ram(self):
        with streaming(0):
            ours = moded(model(BLOCKS, format="fp8"))
            run("20B", ours)
        block = ours.model.diffusion_model.transformer_blocks[1]
        assert comfy.pinned_memory.get_pin(block.attn.to_q) is not None
        assert comfy.pinned_memory.get_pin(block.img_mod[1]) is None

    def test_slots_go_back_when_nothing_streams(self):
        with streaming():
            ours = moded(load("20B", "fp8"))
            run("20B", ours)
        state = find_state(ours.model.diffusion_model)
        assert state.slots.size > 0
        run("20B", ours)
        assert state.slots.size == 0
