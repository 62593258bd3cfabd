"""The switch attention_8bit, and the user's own 8-bit attention."""

import comfy.ldm.modules.attention as comfy_attention
import comfy.ldm.qwen_image.model as qwen_image
import comfy_kitchen
import pytest
import torch
from kernel_cases import INTERPRETED, error
from sampling import BRIEF, assert_fast_path, moded, model, sample, text
from torch.nn.functional import scaled_dot_product_attention

from qwen_fast.kernels import backend
from qwen_fast.kernels.cards import Card
from qwen_fast.model_patch.host.attention import TOO_OLD, keeps_no_inputs
from qwen_fast.model_patch.status import last_status

JOB = BRIEF | {"steps": 1} if INTERPRETED else BRIEF
RTX_30, HOPPER = Card((8, 6), 4), Card((9, 0), 4)


def row(patcher):
    return last_status(patcher)["features"]["attention_8bit"]


@pytest.fixture
def on_card(monkeypatch):
    return lambda card: monkeypatch.setattr(backend, "card", lambda device: card)


@pytest.fixture
def with_kernel(monkeypatch, on_card):
    """The tested ComfyUI pins a comfy-kitchen from before that kernel."""

    def install(kernel):
        monkeypatch.setattr(comfy_kitchen, "int8_attention", kernel, raising=False)
        monkeypatch.setattr(comfy_kitchen, "int8_attention_is_available", lambda device: True, raising=False)

    on_card(RTX_30)
    return install


@pytest.mark.kernels
def test_a_wrong_kernel_fails_a_first_use_check_of_its_own(with_kernel):
    with_kernel(lambda q, k, v: scaled_dot_product_attention(q, k, v.flip(2)))
    stock = model(1)
    plain, ours = moded(stock), moded(stock, attention_8bit=True)
    sample(plain, **JOB)
    assert "attention_8bit" not in last_status(plain)["features"]
    assert torch.equal(sample(ours, **JOB), sample(stock, **JOB))
    assert last_status(ours)["advice"] == "Turn attention_8bit off in Qwen Speed Mode."


@pytest.mark.kernels
def test_the_kernel_s_result_is_used_within_a_wider_limit(with_kernel):
    with_kernel(lambda q, k, v: 1.07 * scaled_dot_product_attention(q, k, v))
    ours = moded(model(1), attention_8bit=True, strict=True)
    assert 0 < error(sample(ours, **JOB), sample(model(1), **JOB)) < 0.05
    assert row(ours) == {"state": "active", "calls": JOB["steps"]}


@pytest.mark.gpu
def test_it_says_why_it_did_not_run(monkeypatch, with_kernel, on_card):
    with_kernel(lambda *_: pytest.fail("the kernel ran"))
    ours = moded(model(1), attention_8bit=True)
    sample(ours, text(masked=3), **JOB)
    assert (row(ours)["state"], "mask" in row(ours)["reason"]) == ("fallback", True)

    chosen = ours.clone()
    chosen.model_options["transformer_options"]["optimized_attention_override"] = lambda run, *a, **k: run(*a, **k)
    sample(chosen, **JOB)
    assert (row(chosen)["state"], "you chose" in row(chosen)["reason"]) == ("off", True)

    monkeypatch.delattr(comfy_kitchen, "int8_attention")
    sample(ours, **JOB)
    assert row(ours) == {"state": "fallback", "calls": 0, "reason": TOO_OLD.reason, "fix": TOO_OLD.fix}
    assert_fast_path(ours)

    if torch.cuda.get_device_capability() == HOPPER.capability and not backend.simulated_capability():
        on_card(HOPPER)
        sample(ours, **JOB)
        assert (row(ours)["state"], "cuDNN" in row(ours)["reason"]) == ("off", True)


@pytest.mark.gpu
@pytest.mark.skipif(not hasattr(comfy_kitchen, "int8_attention"), reason="needs comfy-kitchen 0.2.30 or newer")
@pytest.mark.parametrize("profile", [{}, {"profile": "real_range"}], ids=["plain", "real_range"])
def test_comfy_kitchen_s_kernel_is_finite_and_adds_little_error(on_card, profile):
    on_card(RTX_30)
    stock, job = model(6, **profile), {"size": (512, 512), "steps": 1, "cfg": 1.0}
    truth, alone = sample(model(6, dtype=torch.float32, **profile), **job), sample(moded(stock, "8bit"), **job)
    ours = moded(stock, "8bit", attention_8bit=True, strict=True)
    errors = error(sample(ours, **job), truth), error(alone, truth)
    print("error {:.4f}, and {:.4f} without".format(*errors))
    assert errors[0] <= 1.5 * errors[1]
    assert row(ours) == {"state": "active", "calls": 6}


@pytest.mark.gpu
@pytest.mark.parametrize(("mode", "copied"), [("fast", False), ("exact", True)])
def test_sage_reads_our_buffers_where_they_lie(monkeypatch, mode, copied):
    layouts = set()

    def sage(q, *arguments, **options):
        layouts.add(q.is_contiguous())
        return comfy_attention.attention_pytorch(q, *arguments, **options)

    monkeypatch.setattr(comfy_attention, "attention_sage", sage)
    monkeypatch.setattr(qwen_image, "optimized_attention_masked", sage)
    ours = moded(model(1), mode)
    sample(ours, **JOB)
    layouts.clear()
    sample(ours, **JOB)
    assert layouts == {copied}
    assert_fast_path(ours)


def test_only_comfyui_s_own_bindings_are_spared_the_copies():
    def wrapped(optimized_attention, module):
        def override(_, *arguments):
            return optimized_attention(*arguments)

        override.__module__ = module
        return {"optimized_attention_override": override}

    sage, pytorch = comfy_attention.attention_sage, comfy_attention.attention_pytorch
    assert keeps_no_inputs(sage, {})
    assert keeps_no_inputs(pytorch, wrapped(sage, "comfy.model_patcher"))
    assert not keeps_no_inputs(sage, wrapped(sage, "another_pack"))
    assert not keeps_no_inputs(pytorch, wrapped(print, "comfy.model_patcher"))
