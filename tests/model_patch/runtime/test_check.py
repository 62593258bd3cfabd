"""The first-use check sees a changed host whatever the picture's size, and leaves no trace. `-rP` shows the figures."""

from functools import partial

import nodes
import pytest
import torch
from comparing import DTYPE, assert_matches, assert_stock_ran, leave_to_stock, narrow
from host_changes import CHANGES, CHANGES_21, Block, as_comfyuis_own
from models21 import seeded_conditioning21, seeded_latent21, seeded_model21
from models21 import source as source21
from sampling import CONTEXT, HALF, assert_fast_path, moded, sample, states, text

from qwen_fast.model_patch.host import norms
from qwen_fast.model_patch.qwen_image import layers
from qwen_fast.model_patch.qwen_image import runner as runner20
from qwen_fast.model_patch.qwen_image21 import layers as layers21
from qwen_fast.model_patch.qwen_image21 import runner as runner21
from qwen_fast.model_patch.runtime import check
from qwen_fast.model_patch.runtime.state import find_state
from qwen_fast.model_patch.status import last_status
from qwen_fast.tools.seeded import seeded_model


def sample20(patcher, side=128):
    prompt = text(40, masked=2, references=[(side // 2, side // 2)], method="index_timestep_zero")
    return sample(patcher, prompt, size=(side, side), steps=1, cfg=1.0)


def sample21(patcher, side=192):
    prompt, latent = seeded_conditioning21(40, references=[(side // 2, side // 2)]), seeded_latent21(side, side)
    return nodes.common_ksampler(patcher, 1, 1, 1.0, "euler", "simple", prompt, prompt, latent)[0]["samples"]


def narrow21():
    return seeded_model21(2, **{"dtype": HALF} | DTYPE)


SAMPLE = {"20B": sample20, "2.1": sample21}
NARROW = {"20B": partial(narrow, 1), "2.1": narrow21}
CASES = [("20B", name) for name in CHANGES] + [("2.1", name) for name in CHANGES_21]
UNCHANGED = [(family, "unchanged") for family in SAMPLE]
WIDE = check.Distances(0.2, 0.25)  # several times the limits


@pytest.fixture
def figures(monkeypatch):
    found, measure = [], check.distances
    monkeypatch.setattr(check, "distances", lambda *args: found.append(measure(*args)) or found[-1])
    return found


def judge(ours, family, change, monkeypatch, figures, side):
    """Samples on a host with that change, as if for the first time."""
    if state := find_state(ours.model.diffusion_model):
        state.verdicts.clear()
    if change != "unchanged":
        (CHANGES if family == "20B" else CHANGES_21)[change](monkeypatch)
    SAMPLE[family](ours, side)
    status = last_status(ours)
    print(f"{family}, {status['mode']}, {change}:", *(f"block {a:.4f}, attention {b:.4f};" for a, b in figures))
    assert figures
    if change == "unchanged":
        assert_fast_path(ours, graphs=False)
        assert status["mode"] != "8bit" or states(ours)["gemm_8bit"] == "active"
    else:
        assert_stock_ran(ours, "first-use check found a difference")


@pytest.fixture(scope="module")
def small():
    return {family: moded(build()) for family, build in NARROW.items()}


@pytest.mark.parametrize(("family", "change"), UNCHANGED + CASES)
def test_a_changed_host_is_caught_with_room_to_spare(small, monkeypatch, figures, family, change):
    judge(small[family], family, change, monkeypatch, figures, side=192)
    assert change == "unchanged" or any(a > b for a, b in zip(figures[0], WIDE, strict=True))


def test_an_ignored_mask_is_caught_among_thousands_of_rows(small, monkeypatch, figures):
    judge(small["20B"], "20B", "no text mask", monkeypatch, figures, side=768)
    assert figures[0].attention > WIDE.attention


@pytest.fixture(scope="module")
def full_width():
    with torch.inference_mode():
        stock = {"20B": seeded_model(2, 24, context_dim=CONTEXT), "2.1": seeded_model21(2, 32)}
    return {(family, mode): moded(stock[family], mode) for family in stock for mode in ("fast", "8bit")}


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "change"), UNCHANGED + CASES)
@pytest.mark.parametrize("mode", ["fast", "8bit"])
def test_a_changed_host_is_caught_at_full_size(full_width, monkeypatch, figures, mode, family, change):
    judge(full_width[family, mode], family, change, monkeypatch, figures, side=1024)


def test_exact_is_held_to_every_bit(monkeypatch):
    gate = Block._apply_gate
    monkeypatch.setattr(Block, "_apply_gate", as_comfyuis_own(lambda self, x, *args: gate(self, x * 1.008, *args)))
    stock = narrow(1)
    exact, fast = moded(stock, "exact"), moded(stock)
    assert torch.equal(sample20(exact), sample20(stock))
    assert_stock_ran(exact, "bits that differ")
    sample20(fast)
    assert_fast_path(fast, graphs=False)


@pytest.mark.parametrize(("family", "mode"), [("20B", "exact"), ("20B", "fast"), ("2.1", "fast")])
def test_the_check_is_small_and_leaves_no_trace(monkeypatch, family, mode):
    ours, rows = moded(narrow(3) if family == "20B" else narrow21(), mode, cuda_graphs=False), []
    network, run = ours.model.diffusion_model, partial(SAMPLE[family], ours, 256)
    judge = check._verdict

    def counting(outputs, **others):
        rows.extend(x.shape[1] for x in outputs.attention)
        return judge(outputs, **others)

    monkeypatch.setattr(check, "_verdict", counting)
    SAMPLE[family](moded(ours, "off"), 256)  # loads the weights: the calls that do so count otherwise
    first, status = run(), last_status(ours)
    assert max(rows) == 64
    rows.clear()
    state = find_state(network)
    checked_size = state.arena.size
    state.free_vram()  # keeps the verdicts, and so runs no check
    assert torch.equal(run(), first)
    assert rows == []
    assert state.arena.size >= checked_size
    assert [last_status(ours)[key] for key in ("blocks", "features")] == [status["blocks"], status["features"]]
    assert_fast_path(ours, graphs=False)


@pytest.mark.parametrize("family", SAMPLE)
def test_the_user_s_attention_never_sees_the_crop(family):
    def run(patcher):
        shapes, patched = [], patcher.clone()

        def override(attend, q, *args, **kwargs):
            shapes.append(q.numel())
            return attend(q, *args, **kwargs)

        patched.model_options["transformer_options"]["optimized_attention_override"] = override
        SAMPLE[family](patched, 256)
        return set(shapes), patched

    stock = NARROW[family]()
    seen, ours = run(moded(stock))
    assert seen == run(stock)[0]
    assert_fast_path(ours, graphs=False)


def test_a_hook_that_fits_only_the_whole_picture_runs_stock():
    stock, weights = narrow(1), torch.linspace(0, 2, 64)[:, None]
    layer = stock.model.diffusion_model.transformer_blocks[0].attn.to_v
    layer.register_forward_hook(lambda module, args, out: out * weights.to(out))
    ours = moded(stock)
    sample(stock, size=(128, 128), steps=1)  # on Hopper, a process's first attention call differs from its repeats
    assert torch.equal(sample(ours, size=(128, 128), steps=1), sample(stock, size=(128, 128), steps=1))
    assert_stock_ran(ours, "first-use check failed")


def test_a_stock_output_of_another_shape_runs_stock(monkeypatch):
    forward = Block.forward

    def newer(self, **kwargs):
        text, image = forward(self, **kwargs)
        return text[:, :2], image

    monkeypatch.setattr(Block, "forward", as_comfyuis_own(newer))
    leave_to_stock(narrow(1), "another shape")


@pytest.mark.parametrize("when", ["before its work", "after it"])
def test_a_stock_block_that_writes_into_the_timestep_s_embedding_runs_stock(monkeypatch, when):
    forward = Block.forward

    def newer(self, temb, **kwargs):
        outputs = forward(self, temb=temb.neg_() if when == "before its work" else temb, **kwargs)
        temb.mul_(2)
        return outputs

    monkeypatch.setattr(Block, "forward", as_comfyuis_own(newer))
    leave_to_stock(narrow(2), "writes into inputs")


@pytest.mark.parametrize("mode", ["exact", "fast"])
def test_a_stock_2_1_that_writes_into_its_latent_is_followed(monkeypatch, mode):
    network = source21.QwenImage21Transformer2DModel
    build = network.build_sequence
    newer = as_comfyuis_own(lambda self, x, *args: build(self, x.mul_(3), *args), vars(source21))
    monkeypatch.setattr(network, "build_sequence", newer)
    stock = narrow21()
    ours = moded(stock, mode)
    sample21(stock, 64)  # on Hopper, a process's first attention call differs from its repeats
    assert_matches(mode, sample21(ours, 64), sample21(stock, 64))
    assert last_status(ours)["blocks"]["stock"] == 0


def test_a_norm_that_writes_into_its_input_fails_its_probe():
    class InPlace(torch.nn.LayerNorm):
        def forward(self, x):
            return x.copy_(super().forward(x))

    norm = InPlace(8, elementwise_affine=False)
    assert not norms.is_layer_norm(norm, 8, torch.device("cpu"), torch.float32)


STEPS = [
    ("20B", layers, "bind_block"),
    ("20B", runner20, "Buffers"),
    ("20B", runner20.modulation, "Modulation"),
    ("2.1", layers21, "bind_block"),
    ("2.1", runner21, "TargetPass"),
]


@pytest.mark.parametrize(("family", "owner", "step"), STEPS)
def test_a_failure_in_setting_a_block_up_runs_stock(monkeypatch, family, owner, step):
    def failing(error):
        def fail(*args):
            raise error

        monkeypatch.setattr(owner, step, fail)

    stock, run = NARROW[family](), SAMPLE[family]
    ours = moded(stock)
    run(ours)  # so that the check, which has a guard of its own, is out of the way
    failing(AttributeError("renamed"))
    assert torch.equal(run(ours), run(stock))
    assert_stock_ran(ours, "renamed")
    with pytest.raises(RuntimeError, match=r"renamed.*strict"):
        run(moded(stock, strict=True))
    failing(torch.OutOfMemoryError())
    with pytest.raises(torch.OutOfMemoryError):
        run(ours)
