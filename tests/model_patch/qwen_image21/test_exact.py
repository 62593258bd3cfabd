"""Mode exact on Qwen-Image 2.1."""

import torch
from sampling import moded, states
from sampling21 import BLOCKS, model, sample

from qwen_fast.model_patch.status import last_status


def test_exact_and_hooks_run_stock_and_say_why():
    stock = model()
    exact, hooked = moded(stock, "exact", strict=True), moded(stock)
    expected = sample(stock)
    assert torch.equal(sample(exact), expected)
    assert set(states(exact).values()) == {"off"}
    hooked.set_model_patch(lambda args: args, "single_block")
    assert torch.equal(sample(hooked), expected)
    assert last_status(hooked)["blocks"] == {"pack": 0, "stock": 6 * BLOCKS}
    assert "single_block" in last_status(hooked)["features"]["qk_norm_rope"]["reason"]
