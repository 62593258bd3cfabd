"""Each kind of ControlNet, twice on one model with a changed hint, at sizes that are not whole patches."""

import pytest
from comparing import MODES, assert_differs, assert_matches, narrow
from sampling import assert_fast_path, moded, sample, text
from stock_nodes import diffsynth, fun, instantx, left_half, node, outputs, picture, vae

SIZE = (72, 40)


def conditioned(name, patcher, control_net, seed, start=0.0, **inputs):
    sides = {"positive": text(), "negative": text(6, seed=1)}
    span = {"strength": 1.0, "start_percent": start, "end_percent": 1.0}
    hinted = outputs(name, control_net=control_net, vae=vae(), image=picture(seed), **sides, **span, **inputs)
    return patcher, hinted[0], hinted[1]


def patched(patcher, seed):
    inputs = {"model_patch": diffsynth(), "vae": vae(), "image": picture(seed), "strength": 1.0}
    return (node("QwenImageDiffsynthControlnet", model=patcher, **inputs),)


CONTROLS = {
    "instantx": lambda patcher, seed: conditioned("ControlNetApplyAdvanced", patcher, instantx(), seed),
    "instantx, starting late": lambda patcher, seed: conditioned(
        "ControlNetApplyAdvanced", patcher, instantx(), seed, start=0.5
    ),
    "instantx inpainting": lambda patcher, seed: conditioned(
        "ControlNetInpaintingAliMamaApply", patcher, instantx(inpainting=True), seed, mask=left_half()
    ),
    "fun": lambda patcher, seed: conditioned("ControlNetApplyAdvanced", patcher, fun(), seed),
    "diffsynth": patched,
}


@pytest.mark.parametrize("control", CONTROLS)
def test_control_applies_and_follows_its_hint(control):
    stock = narrow()

    def run(patcher, seed):
        return sample(*CONTROLS[control](patcher, seed), size=SIZE)

    expected = [run(stock, seed) for seed in (1, 2)]
    assert_differs(expected[0], sample(stock, size=SIZE))
    assert_differs(*expected)
    for mode in MODES:
        ours = moded(stock, mode)
        for seed, result in enumerate(expected, 1):
            assert_matches(mode, run(ours, seed), result)
            assert_fast_path(ours)
