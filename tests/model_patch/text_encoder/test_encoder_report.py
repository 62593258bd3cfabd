"""The report in the conditioning, and the row of the status that is made of it."""

import io
import json

import comfy.sampler_helpers
import nodes
import pytest
import torch
from encoders import NARROW, clip, conditioning, ours

from qwen_fast.model_patch.text_encoder.report import KEY, status_row
from qwen_fast.tools.seeded import seeded_latent, seeded_model


def row(**conds):
    return status_row({name: comfy.sampler_helpers.convert_cond(cond) for name, cond in conds.items()})


@pytest.mark.usefixtures("fast_path")
def test_rows():
    stock = clip()
    plain, fast, exact = conditioning(stock), conditioning(ours(stock)), conditioning(ours(stock, "exact"))
    refused = conditioning(ours(clip(fp8=False, dtype=torch.float32)))
    assert row(positive=plain, negative=[[None, {KEY: {"from": "another version"}}]]) is None
    zeroed = nodes.ConditioningZeroOut().zero_out(fast)[0]
    assert row(positive=fast, negative=zeroed) == {"state": "active", "calls": 2}
    combined = nodes.ConditioningCombine().combine(plain, conditioning(ours(stock), "b"))[0]
    assert row(positive=fast, negative=combined) == {"state": "active", "calls": 4}
    assert (row(positive=exact)["state"], row(positive=exact)["calls"]) == ("off", 0)
    assert row(positive=fast, negative=refused) == {
        "state": "fallback",
        "calls": 2,
        "reason": "the encoder's weights are not bf16, fp8 or int8, so it keeps its own layers",
        "fix": "Load the encoder from a bf16, scaled fp8 or int8 file.",
    }


def test_it_is_saved_and_leaves_sampling_as_it_is():
    stock, model, batches = clip(), seeded_model(1, 2, context_dim=128 * NARROW.heads), []
    model.set_model_unet_function_wrapper(
        lambda apply, call: batches.append(len(call["input"])) or apply(call["input"], call["timestep"], **call["c"])
    )
    plain, reported = ([conditioning(source, text) for text in "ab"] for source in (stock, ours(stock, "exact")))
    torch.save(reported, file := io.BytesIO())
    file.seek(0)
    saved = torch.load(file, weights_only=True)
    assert saved[0][0][1][KEY] == json.loads(json.dumps(reported[0][0][1][KEY]))
    first, second = (
        nodes.KSampler().sample(model, 1, 1, 4.0, "euler", "simple", *conds, seeded_latent(32, 32))[0]["samples"]
        for conds in (plain, saved)
    )
    assert torch.equal(first, second)
    assert batches == [2, 2]
