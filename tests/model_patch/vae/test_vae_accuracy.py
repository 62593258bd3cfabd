"""Precision fast against stock, with stock in fp32 as the truth."""

import pytest
import torch
import vaes
from kernel_cases import error
from vaes import FAMILIES, active, latent, picture, status_row, stock, through_node

from qwen_fast.kernels.dispatch import Dispatcher
from qwen_fast.model_patch.report.counters import Report
from qwen_fast.model_patch.vae import check, network, stage

BOUND = 1.1
COLOURS = {"black": (0, 0, 0), "white": (1, 1, 1), "grey": (0.5, 0.5, 0.5), "red": (1, 0, 0), "clear": (0, 1, 0, 0)}


def unclamped(vae):
    """Seeded pictures leave the range, and clamping would hide the error there."""
    vae.process_output = lambda image: image
    return vae


def contenders(family, dtype=vaes.HALF):
    usual = unclamped(stock(family, dtype))
    return through_node(usual), usual, unclamped(stock(family, torch.float32))


def assert_as_good_as_stock(three, method, given, **options):
    with status_row() as row:
        ours, usual, truth = (getattr(vae, method)(given, **options) for vae in three)
    assert (row["state"], row["remembered"]) == ("active", 0), row
    assert (ours.shape, ours.dtype, ours.device) == (usual.shape, usual.dtype, usual.device)
    assert error(ours, truth) <= BOUND * error(usual, truth)
    return row, truth


@pytest.mark.parametrize("family", [*FAMILIES, "Layered"])
def test_saturated_pictures_alpha_and_odd_sizes(family):
    three = contenders(family)
    for pixels in (picture(75, 90), picture(channels=4), picture(seed=1).round()):
        _, encoded = assert_as_good_as_stock(three, "encode", pixels)
        assert_as_good_as_stock(three, "decode", encoded)


@pytest.mark.parametrize("family", FAMILIES)
def test_flat_pictures(family):
    """All pixels of one round alike, which makes it a single draw. So the bound is on them all together."""
    three = contenders(family)
    given = [torch.tensor(colour, dtype=torch.float32).expand(1, 48, 48, -1) for colour in COLOURS.values()]
    for method in ("encode", "decode"):
        with status_row() as row:
            ours, usual, truth = (torch.cat([getattr(vae, method)(x) for x in given]) for vae in three)
        assert row == active(**{f"{method}d": len(given)})
        assert error(ours, truth) <= BOUND * error(usual, truth)
        given = truth.split(1)


@pytest.mark.kernels
@pytest.mark.parametrize("family", FAMILIES)
def test_on_the_kernels_in_fp16(family):
    three = contenders(family, torch.float16)
    assert assert_as_good_as_stock(three, "encode", picture())[0] == active(encoded=1)
    assert assert_as_good_as_stock(three, "decode", latent(three[0], 3, 5))[0] == active(decoded=1)


@pytest.mark.parametrize("family", FAMILIES)
def test_tiles_and_batches(family):
    three = contenders(family)
    fast, step = three[0], three[0].spacial_compression_decode()
    row, _ = assert_as_good_as_stock(three, "decode_tiled", latent(fast, 4, 9), tile_x=6, tile_y=6, overlap=1)
    assert row["decoded"] > 1
    tiles = {"tile_x": 6 * step, "tile_y": 6 * step, "overlap": step}
    assert assert_as_good_as_stock(three, "encode_tiled", picture(4 * step, 9 * step), **tiles)[0]["encoded"] > 1
    batch = latent(fast, batch=2)
    assert assert_as_good_as_stock(three, "decode", batch)[0] == active(decoded=2)
    assert torch.equal(fast.decode(batch)[1:], fast.decode(batch[1:]))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("method", "size"), [("decode", (37, 1)), ("encode", (400, 16))])
def test_strips_join_without_a_seam(family, method, size, monkeypatch):
    """In fp32 on the CPU, where one wrong row stands out from rounding."""
    vae = stock(family, torch.float32, width=16)
    model = vae.first_stage_model.float()
    ours = (network.decoder_of if method == "decode" else network.encoder_of)(model)
    given = torch.randn(vae.latent_channels if method == "decode" else vae.output_channels, *size)
    expected = getattr(model, method)(given[None, :, None] if vae.latent_dim == 3 else given[None]).flatten(0, -3)
    strips = []
    monkeypatch.setattr(stage, "stop_if_cancelled", lambda: strips.append(None))
    monkeypatch.setattr(stage, "STRIP_VALUES", 1)
    monkeypatch.setattr(stage, "ROWS_PER_HALO_ROW", 3)
    found = ours(given, Dispatcher(Report(off={"channel_norm": "", "wide_attention": ""}), {}))
    assert len(strips) > 15
    assert found.shape == expected.shape == ours.output_shape(*given.shape)
    assert max(map(error, found.unbind(1), expected.unbind(1))) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_rounding_stays_well_under_the_first_use_limit(family, monkeypatch):
    monkeypatch.setattr(check, "LIMIT", BOUND)
    fast = through_node(stock(family))
    with status_row() as row:
        fast.decode(fast.encode(picture()))
    assert row == active(decoded=1, encoded=1)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_4096_pixels_a_side(family):
    """2.1 then has a tensor of more than 2**31 values. The bound holds for each band of rows."""
    if torch.cuda.mem_get_info()[0] < 64 * 2**30:
        pytest.skip("stock in fp32 needs 64 GiB")
    three, given = contenders(family), picture(4096, 4096)
    for method, rows in (("encode", -2), ("decode", -3)):
        with status_row() as row:
            results = [getattr(vae, method)(given) for vae in three]
        assert row == active(**{f"{method}d": 1})
        for ours, usual, truth in zip(*(result.cuda().chunk(16, rows) for result in results), strict=True):
            assert error(ours, truth) <= BOUND * error(usual, truth)
        given = results[-1]


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_bytes_repeat_within_the_memory_that_comfyui_is_told(family):
    vae = stock(family)
    side = 1328 // vae.spacial_compression_decode()
    halves = [
        ("decode", network.decoder_of, latent(vae, side, side)),
        ("encode", network.encoder_of, picture(1024, 1024)),
    ]
    for method, build, given in halves:
        first = getattr(through_node(vae), method)(given)
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with status_row() as row:
            assert torch.equal(getattr(through_node(vae), method)(given), first)
        assert row == active(**{f"{method}d": 1})
        shape = (vae.latent_channels, side, side) if method == "decode" else (vae.output_channels, 1024, 1024)
        assert torch.cuda.max_memory_allocated() - before < build(vae.first_stage_model).memory(*shape)
