"""Precision exact, the memory of pictures, what falls back, and how the node sits on a VAE."""

import copy
import gc
import weakref

import comfy.model_management
import comfy.sd
import pytest
import torch
from comfy.ldm.wan import vae as wan
from kernel_cases import error
from vaes import FAMILIES, active, latent, picture, status_row, stock, through_node

from qwen_fast.model_patch.runtime import pictures
from qwen_fast.model_patch.vae import network


def assert_stock_ran(fast, usual, reason, method="decode", given=None):
    given = latent(usual) if given is None else given
    with status_row() as row:
        assert torch.equal(getattr(fast, method)(given), getattr(usual, method)(given))
    assert (row["state"], row["calls"]) == ("fallback", 0)
    assert reason in row["reason"]


@pytest.mark.parametrize("family", FAMILIES)
def test_exact_gives_stocks_bits(family):
    usual = stock(family)
    exact = through_node(through_node(usual), "exact")
    with status_row() as row:
        assert torch.equal(exact.decode(latent(usual)), usual.decode(latent(usual)))
        assert torch.equal(exact.encode(picture()), usual.encode(picture()))
    assert (row["state"], row["calls"]) == ("off", 0)


@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_only_the_same_picture_is_remembered(precision):
    vae, pixels = through_node(stock(), precision), picture()
    first = vae.encode(pixels)
    expected = first.clone()
    first.zero_()
    with status_row() as row:
        assert torch.equal(vae.encode(pixels.clone()), expected)
    assert row == active(remembered=1)
    pixels[0, 20, 30, 1] = 1 - pixels[0, 20, 30, 1].round()
    with status_row() as row:
        assert not torch.equal(vae.encode(pixels), expected)
    assert row["remembered"] == 0


@pytest.mark.parametrize("name", ["encoder.head.2.weight", "encoder.head.0.gamma", "conv1.bias"])
def test_a_weight_that_is_changed_in_place_shows(name):
    usual = stock()
    vae = through_node(usual, "exact")
    vae.encode(picture())
    comfy.model_management.unload_all_models()  # or the change would be to dynamic VRAM's copy
    usual.first_stage_model.get_parameter(name).data.add_(1)
    with status_row() as row:
        assert torch.equal(vae.encode(picture()), usual.encode(picture()))
    assert row["remembered"] == 0


@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_a_later_node_s_wrapper_is_called_once(precision):
    vae, calls = through_node(stock(), precision), []
    expected, inner = vae.decode(latent(vae)), vae.decode

    def wrapper(samples):
        calls.append(samples)
        return inner(samples) if len(calls) == 1 else pytest.fail("it was entered again")

    vae.decode = wrapper
    assert torch.equal(vae.decode(latent(vae)), expected)


def test_the_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(pictures, "MAX_BYTES", int(2.5 * picture().nbytes))
    vae = through_node(stock(), "exact")
    with status_row() as row:
        for pixels in (*(picture(seed=seed) for seed in (0, 1, 2, 0, 2)), picture(96), picture(96)):
            vae.encode(pixels)
    assert row["remembered"] == 1


def test_a_patched_weight_is_used_and_the_input_is_unchanged():
    usual, name = stock(), "encoder.head.2.weight"
    before, fast = (dict(vars(usual)), usual.encode(picture())), through_node(usual)
    plain = fast.encode(picture())
    fast.patcher.add_patches({name: (fast.first_stage_model.state_dict()[name].cpu().clone(),)})
    with status_row() as row:
        patched = fast.encode(picture())
    assert row == active(encoded=1)
    assert error(patched, through_node(fast, "exact").encode(picture())) < error(patched, plain) / 10
    assert vars(usual) == before[0]
    assert torch.equal(usual.encode(picture()), before[1])


def test_a_copy_follows_its_own_network():
    """Select VAE Device makes such a copy."""
    moved, other = copy.copy(through_node(stock())), stock("Layered")
    vars(moved).update(vars(other))
    with status_row() as row:
        assert moved.decode(latent(other)).shape[-1] == 4
    assert row == active(decoded=1)


def test_it_does_not_keep_the_weights_alive():
    fast = through_node(stock())
    fast.decode(fast.encode(picture()))
    model = weakref.ref(fast.first_stage_model)
    del fast
    gc.collect()
    assert model() is None


def test_comfyui_is_told_the_smaller_need(monkeypatch):
    usual, needs = stock(width=96), []

    def load(models, memory_required, **options):
        needs.append(memory_required)
        raise comfy.model_management.InterruptProcessingException

    monkeypatch.setattr(comfy.model_management, "load_models_gpu", load)
    for vae in (through_node(usual), usual):
        with pytest.raises(comfy.model_management.InterruptProcessingException):
            vae.decode(latent(usual, 166, 166))
    ours, stocks = needs
    assert ours < stocks / 4


@pytest.mark.parametrize("family", FAMILIES)
def test_without_room_it_falls_back_to_tiles_and_forgets_their_result(family, monkeypatch):
    fast, run, failures = through_node(stock(family)), network.Network.__call__, []
    whole = fast.decode(latent(fast)), fast.encode(picture(seed=1))

    def short_of_memory(*args):
        if failures:
            raise failures.pop()
        return run(*args)

    monkeypatch.setattr(network.Network, "__call__", short_of_memory)
    for method, given, expected in zip(("decode", "encode"), (latent(fast), picture()), whole, strict=True):
        failures.append(torch.OutOfMemoryError("out of memory"))
        with status_row() as row:
            assert getattr(fast, method)(given).shape == expected.shape
        assert (row["state"], failures) == ("active", [])
    with status_row() as row:
        fast.encode(picture())
    assert row == active(encoded=1)


def test_tiles_are_smaller_than_the_picture_that_had_no_room(monkeypatch):
    fast, run = through_node(stock()), network.Network.__call__

    def short_of_memory(self, x, ops):
        if max(x.shape[1:]) > 32:
            raise torch.OutOfMemoryError("out of memory")
        return run(self, x, ops)

    monkeypatch.setattr(network.Network, "__call__", short_of_memory)
    with status_row() as row:
        assert fast.decode(latent(fast, 2, 64)).shape[-3:-1] == (16, 512)
    assert row["state"] == "active"


def test_several_frames_run_on_stock():
    usual = stock()
    assert_stock_ran(through_node(usual), usual, "several frames", given=latent(usual, 2, 2, frames=2))
    assert_stock_ran(through_node(usual), usual, "several frames", "encode", picture(16, 16, batch=5))


def test_fp32_runs_on_stock():
    usual = stock(dtype=torch.float32)
    assert_stock_ran(through_node(usual), usual, "fp32")


def test_an_unknown_vae_passes_through_untouched():
    class Theirs(comfy.sd.VAE):
        pass

    other, subclass, wrapped = comfy.sd.VAE({}), stock(), stock()
    subclass.__class__, wrapped.decode = Theirs, lambda latent: None
    for vae, reason in ((other, "not a VAE of Qwen-Image"), (subclass, "Theirs"), (wrapped, "decode")):
        before = dict(vars(vae))
        with status_row() as row:
            assert through_node(vae) is vae
        assert vars(vae) == before
        assert row["state"] == "fallback"
        assert reason in row["reason"]


@pytest.mark.parametrize("change", ["hook", "padding", "attention", "class", "object patch"])
def test_another_packs_change_runs_on_stock_and_is_not_remembered(change, monkeypatch):
    usual = stock()
    fast, encoder = through_node(usual), usual.first_stage_model.encoder
    fast.encode(picture())
    if change == "hook":
        encoder.middle[0].register_forward_hook(lambda module, args, out: -out)
    elif change == "padding":
        encoder.conv1.padding_mode = "circular"
    elif change == "attention":
        encoder.middle[1].optimized_attention = lambda q, k, v: v
    elif change == "class":
        monkeypatch.setattr(wan.RMS_norm, "forward", lambda self, x: x.tanh())
    else:
        for vae in (usual, fast):
            vae.patcher.add_object_patch("encoder.head.1", torch.nn.Tanh())
    for _ in range(2):
        assert_stock_ran(fast, usual, "another node pack", "encode", picture())


@pytest.mark.parametrize("change", ["activation", "interpolation", "padding", "extra part"])
def test_a_comfyui_that_computes_otherwise_runs_on_stock(change):
    usual = stock()
    decoder, reason = usual.first_stage_model.decoder, "first-use check"
    if change == "activation":
        decoder.upsamples[5].residual[4] = torch.nn.Tanh()
    elif change == "interpolation":
        decoder.upsamples[11].resample[0].mode = "bilinear"
    elif change == "padding":
        decoder.upsamples[11].resample[1].padding = (1, 0)
        decoder.upsamples[11].resample.append(torch.nn.ReplicationPad2d((1, 1, 0, 0)))
    else:
        decoder.head.append(torch.nn.Tanh())
        reason = "the fast VAE failed"
    fast = through_node(usual)
    for _ in range(2):
        assert_stock_ran(fast, usual, reason)


def test_a_vae_that_lacks_a_part_runs_on_stock():
    usual = stock()
    del usual.first_stage_model.conv1
    assert_stock_ran(through_node(usual), usual, "the fast VAE failed")


def test_a_wrong_latent_gets_stocks_own_error():
    usual, wrong = stock(), torch.zeros(1, 4, 1, 5, 5)
    with pytest.raises(RuntimeError) as expected:
        usual.decode(wrong)
    fast = through_node(usual)
    with pytest.raises(RuntimeError) as found:
        fast.decode(wrong)
    assert str(found.value) == str(expected.value)
    with status_row() as row:
        fast.decode(latent(usual))
    assert row == active(decoded=1)
