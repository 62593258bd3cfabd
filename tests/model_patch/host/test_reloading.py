import comfy.model_management
import comfy.sd
import pytest
import torch
from sampling import HEADS, moded, model, sample

from qwen_fast.model_patch.host.loader import reloading
from qwen_fast.tools.seeded import seeded_lora


@pytest.mark.gpu
def test_comfyui_stages_the_model_again_only_after_something_else_touched_it(monkeypatch):
    stock = model()
    if not stock.is_dynamic():
        pytest.skip("needs dynamic VRAM")
    tuned = comfy.sd.load_lora_for_models(stock, None, seeded_lora(2, HEADS), 1.0, 0)[0]
    ours, expected = moded(tuned, "exact"), sample(tuned)
    passes, visit = [], type(stock)._load_list
    monkeypatch.setattr(type(stock), "_load_list", lambda *args, **kwargs: passes.append(1) or visit(*args, **kwargs))

    def stagings():
        passes.clear()
        assert torch.equal(sample(ours), expected)
        return len(passes)

    monkeypatch.setattr(reloading, "_reload_is_noop", {})
    assert [stagings(), stagings(), stagings()] == [1, 1, 0]  # the first pass that could be skipped is watched
    for disturb in (lambda: sample(stock), lambda: sample(tuned), comfy.model_management.unload_all_models):
        disturb()
        assert [stagings(), stagings()] == [1, 0]
    ours.partially_unload(ours.offload_device, 1e32)
    assert [stagings(), stagings()] == [1, 0]


@pytest.mark.gpu
def test_a_pass_that_does_real_work_is_never_skipped(monkeypatch):
    ours, passes = moded(model(), "exact"), []
    if not ours.is_dynamic():
        pytest.skip("needs dynamic VRAM")
    visit = type(ours)._load_list

    def newer(patcher, *args, **kwargs):
        passes.append(1)
        patcher.model.diffusion_model.proj_out.loads = len(passes)
        return visit(patcher, *args, **kwargs)

    monkeypatch.setattr(type(ours), "_load_list", newer)
    monkeypatch.setattr(reloading, "_reload_is_noop", {})
    for _ in range(4):
        sample(ours)
    assert len(passes) == 4


def test_watching_a_pass_reads_parameters_and_no_other_tensor():
    class Evicted(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            assert function.__name__ == "__get__", "its memory is gone"
            return super().__torch_function__(function, types, args, kwargs)

    patcher = model(1)
    layer = patcher.model.diffusion_model.proj_out
    layer._v_bias = torch.zeros(64).as_subclass(Evicted)
    before = reloading._snapshot(patcher)
    assert reloading._snapshot(patcher) == before
    layer.bias.add_(1)
    assert reloading._snapshot(patcher) != before


@pytest.mark.gpu
def test_a_pass_is_watched_after_the_weights_were_evicted(monkeypatch):
    monkeypatch.setattr(reloading, "_reload_is_noop", {})
    ours = moded(model(), "exact")
    if not ours.is_dynamic():
        pytest.skip("needs dynamic VRAM")
    expected = sample(ours)
    assert ours._vbar_get().free_memory(2**40) > 0  # as another model's fault does, which leaves the backups
    assert torch.equal(sample(ours), expected)
    assert list(reloading._reload_is_noop.values()) == [True]
