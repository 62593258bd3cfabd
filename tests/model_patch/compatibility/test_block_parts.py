"""Parts of a later block that are swapped or set by plain assignment, on a model that our block has already run."""

import comfy.ops
import nodes
import pytest
import torch
from comfy.patcher_extension import WrappersMP
from comfy_extras.nodes_nag import NAGuidance
from comparing import DTYPE, MODES, assert_differs, assert_matches, follow_stock, leave_to_stock, narrow
from host_changes import as_comfyuis_own, helper, source
from models21 import seeded_conditioning21, seeded_latent21, seeded_model21
from sampling import HALF, HEADS, assert_fast_path, moded, sample
from torch import nn

from qwen_fast.model_patch.host import norms
from qwen_fast.model_patch.status import last_status

WIDTH = 128 * HEADS
OPS = comfy.ops.manual_cast


def sample20(patcher):
    return sample(patcher, cfg=1.0)


def sample21(patcher):
    prompt, latent = seeded_conditioning21(7), seeded_latent21(64, 48)
    return nodes.common_ksampler(patcher, 1, 3, 1.0, "euler", "simple", prompt, prompt, latent)[0]["samples"]


def narrow21():
    return seeded_model21(3, HEADS, **{"dtype": HALF} | DTYPE)


FAMILIES = {"20B": (lambda: narrow(3), sample20, MODES), "2.1": (narrow21, sample21, ["fast"])}


def blocks_of(patcher):
    return patcher.model.diffusion_model.transformer_blocks


def assign(name, make):
    owner, _, attribute = name.rpartition(".")
    return lambda block: setattr(block.get_submodule(owner), attribute, make())


def of_class(name, cls):
    return lambda block: setattr(block.get_submodule(name), "__class__", cls)


def affine_norm():
    norm = OPS.LayerNorm(WIDTH, eps=1e-6)
    norm.weight.data.fill_(-2), norm.bias.data.zero_()
    return norm


class LoaderLayerNorm(OPS.LayerNorm):
    """As another loader's: its own code, which computes the same unless it is set not to."""

    gain = 1

    def forward(self, x):
        return self.gain * super().forward(x)


class LoaderRMSNorm(OPS.RMSNorm):
    gain = 1

    def forward(self, x):
        return self.gain * super().forward(x)


class Uncentred(OPS.LayerNorm):
    def forward(self, x):
        return nn.functional.rms_norm(x, self.normalized_shape, eps=self.eps)


class OwnEpsilon(OPS.LayerNorm):
    def forward(self, x):
        return nn.functional.layer_norm(x, self.normalized_shape, eps=1e-5)


class Unnormed(OPS.RMSNorm):
    """It keeps the weight, which stock's 2.1 block reads by itself."""

    def forward(self, x):
        return x


def with_loader_norms(patcher):
    for module in blocks_of(patcher).modules():
        if isinstance(module, nn.LayerNorm | nn.RMSNorm):
            module.__class__ = LoaderLayerNorm if isinstance(module, nn.LayerNorm) else LoaderRMSNorm
    return patcher


SWAPS_20B = {
    "img_mlp.net.1": assign("img_mlp.net.1", nn.Softplus),
    "attn.to_out.1": assign("attn.to_out.1", nn.Tanh),
    "img_mlp.net.3": lambda block: block.img_mlp.net.append(nn.Tanh()),
    "img_mlp.net.0": assign("img_mlp.net.0.approximate", lambda: "none"),
    "img_norm2": assign("img_norm2", nn.Identity),
    "img_norm1": assign("img_norm1", affine_norm),
    "attn.norm_added_k": assign("attn.norm_added_k", nn.Identity),
    "epsilon": assign("attn.norm_k.eps", lambda: 1.0),
    "txt_norm1": of_class("txt_norm1", Uncentred),
    "txt_norm2": of_class("txt_norm2", OwnEpsilon),
}
SWAPS_21 = {
    "attn.norm_k": of_class("attn.norm_k", Unnormed),
    "epsilon": assign("attn.norm_k.eps", lambda: 1.0),
    "img_norm1": assign("img_norm1", affine_norm),
    "img_norm2": of_class("img_norm2", Uncentred),
}


def assert_left_to_stock(ours, family, part, calls=3):
    """2.1's loop is ours or stock's as a whole."""
    assert last_status(ours)["blocks"]["stock"] == (calls if family == "20B" else 3 * calls)
    with pytest.raises(RuntimeError, match=f"{part}.*strict"):
        FAMILIES[family][1](moded(ours, native_kernels=False, cuda_graphs=False, strict=True))


@pytest.mark.parametrize(
    ("family", "part"), [*(("20B", name) for name in SWAPS_20B), *(("2.1", name) for name in SWAPS_21)]
)
def test_a_part_swapped_between_runs_is_left_to_stock(family, part):
    build, run, (mode, *_) = FAMILIES[family]
    stock = build()
    ours = moded(stock, mode)
    run(ours)
    (SWAPS_20B if family == "20B" else SWAPS_21)[part](blocks_of(stock)[2])
    result = run(ours)
    assert_left_to_stock(ours, family, part)
    assert torch.equal(result, run(stock))


def after_the_first_step(patcher, change):
    def late(executor, x, timestep, *args, **kwargs):
        if timestep[0] < 0.99:
            change(executor.class_obj.transformer_blocks[2])
        return executor(x, timestep, *args, **kwargs)

    patched = patcher.clone()
    patched.add_wrapper(WrappersMP.DIFFUSION_MODEL, late)
    return patched


@pytest.mark.parametrize(
    ("family", "part"),
    [("20B", "img_mlp.net.1"), ("20B", "img_mlp.net.0"), ("20B", "txt_norm1"), ("2.1", "attn.norm_k")],
)
def test_a_part_swapped_within_a_run_is_left_to_stock_from_then_on(family, part):
    build, run, (mode, *_) = FAMILIES[family]
    change = (SWAPS_20B if family == "20B" else SWAPS_21)[part]
    ours = after_the_first_step(moded(build(), mode), change)
    result = run(ours)
    assert_left_to_stock(ours, family, part, calls=2)
    assert_matches(mode, result, run(after_the_first_step(build(), change)))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_new_epsilon_is_followed_and_not_replayed(family):
    build, run, (mode, *_) = FAMILIES[family]
    stock = build()
    ours = moded(stock, mode)
    before = run(ours)
    for block in blocks_of(stock)[1:]:
        block.img_norm1.eps = block.img_norm2.eps = 100.0
    result = run(ours)
    assert_fast_path(ours)
    expected = run(stock)
    assert_matches(mode, result, expected)
    assert_differs(expected, before)


@pytest.mark.parametrize("family", FAMILIES)
def test_another_loader_s_norms_are_probed_once_and_run_on_our_block(monkeypatch, family):
    build, run, modes = FAMILIES[family]
    stock, probes, probe = with_loader_norms(build()), [], norms._probe
    monkeypatch.setattr(norms, "_probed", {})
    monkeypatch.setattr(norms, "_probe", lambda norm, *args: probes.append(type(norm)) or probe(norm, *args))
    expected = run(stock)
    for mode in modes:
        ours = moded(stock, mode)
        assert_matches(mode, run(ours), expected)
        assert_fast_path(ours)
    assert set(probes) == {LoaderLayerNorm, LoaderRMSNorm}
    probes.clear()
    run(ours)
    assert probes == []


@pytest.mark.parametrize("gain", [-1, torch.tensor(-1.0)], ids=["number", "tensor"])
@pytest.mark.parametrize(("family", "part"), [("20B", "img_norm2"), ("20B", "attn.norm_q"), ("2.1", "attn.norm_q")])
def test_one_norm_of_a_proven_class_that_is_set_otherwise_is_left_to_stock(family, part, gain):
    build, run, (mode, *_) = FAMILIES[family]
    stock = with_loader_norms(build())
    blocks_of(stock)[2].get_submodule(part).gain = gain
    ours = moded(stock, mode)
    result = run(ours)
    assert_left_to_stock(ours, family, part)
    assert torch.equal(result, run(stock))


def with_nag(patcher):
    return NAGuidance.execute(patcher, nag_scale=5.0, nag_alpha=0.5, nag_tau=1.5)[0]


def test_nag_s_hook_which_stock_never_reads_stays_on_our_block():
    follow_stock(with_nag(narrow()))
    ours = moded(with_nag(narrow21()))
    sample21(ours)
    assert_fast_path(ours)


def test_nag_runs_stock_on_a_host_that_reads_its_hook(monkeypatch):
    def reading(attend, *args, transformer_options, **more):
        out = attend(*args, transformer_options=transformer_options, **more)
        for hook in transformer_options.get("patches", {}).get("attn1_output_patch", ()):
            out = hook(out, transformer_options)
        return out

    helper(source.Attention, "forward", "optimized_attention_masked", reading)(monkeypatch)
    stock = narrow()
    follow_stock(stock)
    leave_to_stock(with_nag(stock), "first-use check")


class Preference(nn.Module):
    """Newer ComfyUIs give one to each attention module, and pass it to the attention function."""

    def __init__(self, function=None):
        super().__init__()
        self.function = function


@pytest.mark.parametrize("whole", [True, False], ids=["the module", "its function"])
def test_a_preferred_attention_set_by_an_object_patch_runs_on_our_block(monkeypatch, whole):
    attend, forward, stock = source.optimized_attention_masked, source.Attention.forward, narrow()
    plain, running = sample(stock), []

    def with_preference(*args, preferred_attention=None, **more):
        return ((preferred_attention or running[-1]).function or attend)(*args, **more)

    def newer(self, **kwargs):
        running.append(self.comfy_attention)
        try:
            return forward(self, **kwargs)
        finally:
            running.pop()

    monkeypatch.setattr(source, "optimized_attention_masked", with_preference)
    monkeypatch.setattr(source.comfy.ldm.modules.attention, "attention_pytorch", with_preference)
    monkeypatch.setattr(source.Attention, "forward", as_comfyuis_own(newer))
    for block in blocks_of(stock):
        block.attn.comfy_attention = Preference()

    def negated(*args, **more):
        return -attend(*args, **more)

    name, patched = "diffusion_model.transformer_blocks.1.attn.comfy_attention", stock.clone()
    patched.add_object_patch(*(name, Preference(negated)) if whole else (f"{name}.function", negated))
    follow_stock(patched, unlike=plain)
