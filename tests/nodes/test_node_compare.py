"""Qwen Speed Compare, on a narrow Qwen-Image and a narrow VAE."""

import dataclasses
import json
import math
import statistics
from functools import partial
from types import SimpleNamespace

import comfy.model_management
import comfy.sd
import comfy.utils
import ksampler_inputs
import nodes
import pytest
import torch
from comfy.patcher_extension import WrappersMP
from ksampler_inputs import random
from PIL import ImageDraw
from sampling import CONTEXT

from qwen_fast.model_patch import attach, status
from qwen_fast.model_patch.compare import sheet as compare_sheet
from qwen_fast.model_patch.compare import trials
from qwen_fast.model_patch.compare.figures import is_tie, pixel_error
from qwen_fast.model_patch.settings import KEY, Settings
from qwen_fast.nodes.compare import QwenSpeedCompare
from qwen_fast.nodes.speed_mode import QwenSpeedMode
from qwen_fast.tools.seeded import seeded_model, write_vae_file
from qwen_fast.tools.server.helper_nodes import in_mode

inputs = partial(ksampler_inputs.inputs, steps=2, cfg=1.0, latent_image={"samples": random(3, 1, 16, 1, 4, 6)})


@pytest.fixture(scope="module")
def vae(tmp_path_factory):
    file = write_vae_file(tmp_path_factory.mktemp("vae") / "vae.safetensors", width=16)
    return comfy.sd.VAE(comfy.utils.load_torch_file(str(file)))


@pytest.fixture
def model():
    return seeded_model(1, heads=2, context_dim=CONTEXT)


@pytest.fixture
def written(monkeypatch):
    """Each line that is drawn on a sheet, in order. None may run into the next column or off the sheet."""
    lines, draw = [], ImageDraw.ImageDraw.text

    def text(pen, corner, line, colour, font):
        _, _, right, bottom = pen.textbbox(corner, line, font)
        assert right - corner[0] <= compare_sheet.NARROWEST
        assert bottom <= pen.im.size[1]
        lines.append(line)
        draw(pen, corner, line, colour, font)

    monkeypatch.setattr(ImageDraw.ImageDraw, "text", text)
    return lines


@torch.inference_mode()
def compare(model, vae, modes=("exact",), runs=1, **changes):
    switches = {f"try_{mode}": mode in modes for mode in ("exact", "fast", "8bit")}
    output = QwenSpeedCompare.execute(model, vae, runs, **inputs(**changes), **switches)
    (report,) = json.loads(json.dumps(output.ui["qwen_fast_compare"], allow_nan=False))
    return output[0], output[1], {row["mode"]: row for row in report["rows"]}


def holds(sheet, picture):
    """Whether the picture is in the sheet, pixel for pixel."""
    sheet, picture = (sheet * 255).round().byte(), (picture.cpu() * 255).byte()
    height, width = picture.shape[:2]
    corners = (sheet == picture[0, 0]).all(-1).nonzero().tolist()
    return any(torch.equal(sheet[y : y + height, x : x + width], picture) for y, x in corners)


def test_the_baseline_is_stock_and_the_switches_are_kept(model, vae, on_gpu):
    chosen = QwenSpeedMode.execute(model, "8bit", fuse_text_qkv=False)[0]
    sheets, text, rows = compare(chosen, vae, ("exact", "fast", "8bit"))
    assert {name: row["status"]["mode"] for name, row in rows.items()} == {"stock": "off"} | {
        mode: mode for mode in ("exact", "fast", "8bit")
    }
    assert rows["stock"]["status"]["blocks"]["pack"] == 0
    assert rows["fast"]["status"]["features"]["text_qkv"]["reason"] == "fuse_text_qkv is off"
    assert (rows["exact"]["identical"], rows["exact"]["mae"], rows["exact"]["psnr"]) == (True, 0, None)
    assert all((row["peak_vram_gib"] is not None) == on_gpu for row in rows.values())
    assert on_gpu or "residual_gate" in next(line for line in text.splitlines() if "fell back" in line)
    assert chosen.get_attachment(KEY).mode == "8bit"
    with torch.inference_mode():
        (stock,) = nodes.VAEDecode().decode(vae, *nodes.KSampler().sample(model, **inputs()))
    assert holds(sheets[0], stock[0])


def test_a_difference_is_measured(model, vae):
    _, text, rows = compare(in_mode("fast", lambda output: output + 0.3, model), vae, ("fast",))
    assert not rows["fast"]["identical"]
    assert rows["fast"]["mae"] > 0
    assert f"{rows['fast']['psnr']:.1f} dB" in text


def test_every_switch_reaches_each_trial(model, vae):
    seen = []

    def watch(executor, *args, **kwargs):
        seen.append(executor.class_obj.model_patcher.get_attachment(KEY))
        return executor(*args, **kwargs)

    flipped = {name: not value for name, value in dataclasses.asdict(Settings()).items() if name != "mode"}
    chosen = attach.with_settings(model, Settings(**flipped))
    chosen.add_wrapper(WrappersMP.OUTER_SAMPLE, watch)
    with torch.inference_mode():
        output = QwenSpeedCompare.execute(chosen, vae, 1, **inputs(steps=1))
    assert list(dict.fromkeys(seen)) == [Settings(mode, **flipped) for mode in ("off", "exact", "fast", "8bit")]
    assert output.ui["qwen_fast_compare"][0]["switches"] == flipped


def test_a_switch_that_is_off_explains_an_identical_8bit(model, vae, written):
    _, text, rows = compare(QwenSpeedMode.execute(model, "fast", native_kernels=False)[0], vae, ("8bit",))
    assert rows["8bit"]["identical"]
    assert "native_kernels is off, so every mode keeps stock's arithmetic, and nothing runs in 8 bits." in text
    assert [line for line in written if "is off" in line] == ["native_kernels is off"]


def test_8_bit_attention_is_named_only_where_it_was_counted(model, vae, written, monkeypatch):
    def counted_in_fast(patcher, last_status=status.last_status):
        found = last_status(patcher)
        found["features"]["attention_8bit"] = {"state": "active", "calls": 2 * (found["mode"] == "fast")}
        return found

    monkeypatch.setattr(status, "last_status", counted_in_fast)
    _, text, rows = compare(attach.with_settings(model, Settings(attention_8bit=True)), vae, ("exact", "fast"))
    assert [mode for mode, row in rows.items() if row["attention_8bit"]] == ["fast"]
    assert written.count("attention in 8 bits") == 1
    assert "fast: attention ran in 8 bits." in text


def test_the_time_is_the_median_of_several_runs_and_their_spread_is_shown(model, vae, written):
    _, text, rows = compare(model, vae, runs=3, steps=1)
    for row in rows.values():
        each = row["seconds_each"]
        assert (len(each), row["seconds"]) == (3, statistics.median(each))
        spread = f"{min(each):.2f} to {max(each):.2f} s"
        assert spread in text
        assert f"{spread} in 3 runs" in written


@pytest.fixture
def clock(monkeypatch):
    """Gives a model whose runs take as long as `seconds(mode, how many runs came before)` says, and their modes."""

    def timed(model, seconds):
        now, modes = [0.0], []

        def spend(executor, *args, **kwargs):
            modes.append(executor.class_obj.model_patcher.get_attachment(KEY).mode)
            now[0] += seconds(modes[-1], len(modes))
            return executor(*args, **kwargs)

        monkeypatch.setattr(trials, "time", SimpleNamespace(perf_counter=lambda: now[0]))
        model.add_wrapper(WrappersMP.OUTER_SAMPLE, spend)
        return modes

    return timed


def test_the_modes_take_turns_so_a_card_that_speeds_up_names_no_winner(model, vae, clock, written):
    order = clock(model, lambda _, before: 100 - 3 * before)
    _, text, rows = compare(model, vae, ("exact", "fast"), runs=3, steps=1)
    assert order[::2] == order[1::2] == ["off", "exact", "fast", "fast", "exact", "off", "off", "exact", "fast"]
    assert rows["fast"]["ties_with"] == ["stock", "exact"]
    assert "A tie: stock, exact, fast." in text
    assert sum(line.endswith("   tie") for line in written) == 2


@pytest.mark.parametrize(("runs", "ranking"), [(2, "The fastest is exact."), (1, "no mode is called the fastest")])
def test_a_difference_beyond_the_noise_has_a_winner_if_the_noise_is_known(model, vae, clock, runs, ranking):
    clock(model, lambda mode, before: before + (50 if mode == "exact" else 100))
    _, text, rows = compare(model, vae, runs=runs, steps=1)
    assert (rows["exact"]["ties_with"], ranking in text) == ([], True)


def test_runs_that_agree_by_chance_do_not_make_a_small_difference_count():
    assert is_tie([1.0, 1.0], [1.01, 1.01])
    assert not is_tie([1.0, 1.0], [1.03, 1.03])


def test_each_sheet_of_a_batch_has_its_own_figures(model, vae, written):
    shifted = in_mode("exact", lambda output: output + output.new_tensor([0, 0.1, 0.6]).view(3, 1, 1, 1, 1), model)
    _, text, rows = compare(shifted, vae, latent_image={"samples": random(4, 3, 16, 1, 4, 4)})
    same, near, far = rows["exact"]["pictures"]
    assert (same, rows["exact"]["identical"]) == ({"identical": True, "mae": 0, "psnr": None}, False)
    assert 0 < near["mae"] < far["mae"]
    assert rows["exact"]["mae"] == pytest.approx((near["mae"] + far["mae"]) / 3)
    assert [line for line in written if line.startswith(("MAE", "identical"))] == [
        "identical",
        *(f"MAE {picture['mae']:.2f}   PSNR {picture['psnr']:.1f} dB" for picture in (near, far)),
    ]
    assert "all 3 pictures together" in text


def test_one_bar_covers_the_warm_ups_and_the_timed_runs(model, vae, monkeypatch):
    progress = []
    monkeypatch.setattr(comfy.utils, "PROGRESS_THROTTLE_MIN_INTERVAL", 0)
    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", lambda done, total, *_, **__: progress.append((done, total)))
    _, _, rows = compare(model, vae, runs=2, steps=5)
    assert list(dict.fromkeys(progress)) == [(done, 36) for done in range(1, 37)]
    assert [row["status"]["steps"] for row in rows.values()] == [5, 5]


def test_a_cancel_in_a_later_mode_stops_the_node(model, vae):
    def cancel(output):
        comfy.model_management.interrupt_current_processing()
        return output

    try:
        with pytest.raises(comfy.model_management.InterruptProcessingException):
            compare(in_mode("exact", cancel, model), vae)
    finally:
        comfy.model_management.interrupt_current_processing(False)


def test_a_mode_that_fails_is_named_and_the_others_are_shown(model, vae, written):
    broken = in_mode("exact", lambda output: output * math.nan, model)
    _, text, rows = compare(broken, vae, ("exact", "fast"))
    assert "NaN" in rows["exact"]["error"]
    assert "exact failed" in text
    assert rows["fast"]["seconds"] > 0
    failed, after = written.index("exact   failed"), [line.startswith("fast ") for line in written].index(True)
    assert "".join(written[failed + 1 : after]).replace(" ", "") == rows["exact"]["error"].replace(" ", "")
    with pytest.raises(RuntimeError, match=r"strict|NaN"):
        compare(QwenSpeedMode.execute(broken, "fast", strict=True)[0], vae)


def test_each_picture_of_a_batch_and_each_layer_gets_a_sheet(vae):
    layered = seeded_model(1, heads=2, context_dim=CONTEXT, layered=True, default_ref_method="negative_index")
    sheets, _, rows = compare(layered, vae, latent_image={"samples": random(4, 2, 16, 3, 4, 4)})
    assert len(sheets.flatten(1).unique(dim=0)) == 6
    assert rows["exact"]["identical"]


@pytest.mark.parametrize(
    ("changes", "cause"), [({"modes": ()}, "no mode"), ({"denoise": 0.0}, "denoise"), ({"runs": 0}, "timed run")]
)
def test_nothing_to_compare_is_an_error(model, vae, changes, cause):
    with pytest.raises(ValueError, match=cause):
        compare(model, vae, **changes)


def test_pixel_error_follows_the_definitions():
    stock = torch.full((2, 2, 2, 3), 100, dtype=torch.uint8)
    other = stock.clone()
    other[0, 0], other[1, 1] = 90, 110
    assert pixel_error(other, stock) == pytest.approx({"mae": 5, "psnr": 10 * math.log10(255**2 / 50)})


def test_a_long_error_is_cut_to_its_column(written):
    stock = compare_sheet.Sampled(["stock"], torch.zeros(16, 16, 3, dtype=torch.uint8), "")
    compare_sheet.draw(stock, [compare_sheet.Failed(["8bit   failed"], "CUDA ran out of memory.\n" * 200)])
    assert any(line.endswith("[...]") for line in written)


def test_the_map_marks_a_change_that_is_only_in_alpha():
    stock = torch.full((40, 40, 4), 255, dtype=torch.uint8)
    other = stock.clone()
    other[:5, :7, 3] = 0

    def hottest(picture):
        sheet = compare_sheet.draw(compare_sheet.Sampled([], stock, ""), [compare_sheet.Sampled([], picture, "")])
        return int(((sheet * 255).round() == torch.tensor(compare_sheet.RAMP[64])).all(-1).sum())

    assert hottest(other) - hottest(stock) == 35
