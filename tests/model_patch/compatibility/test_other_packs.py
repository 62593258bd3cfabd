"""Node packs that replace or watch the model's modules and methods, on a model that our block has already run."""

import copy

import comfy.ldm.qwen_image.model as source
import comfy.memory_management
import comfy.model_management
import pytest
import torch
from comfy.patcher_extension import WrappersMP
from comparing import MODES, assert_differs, assert_matches, assert_stock_ran, follow_stock, narrow
from sampling import NATIVE, assert_fast_path, moded, sample
from stock_nodes import lora_file, node, with_lora

from qwen_fast.model_patch.attach import for_sampling
from qwen_fast.model_patch.host import memory
from qwen_fast.model_patch.status import last_status

BLOCKS = 3
CALLS = 6


class Trial:
    def __init__(self, mode):
        self.mode, self.stock = mode, narrow(BLOCKS)
        self.model = self.stock.model.diffusion_model
        self.blocks = self.model.transformer_blocks
        self.ours = moded(self.stock, mode)
        self.plain = sample(self.ours)
        self.kept = []

    def replace(self, name, value):
        self.ours = self.ours.clone()
        self.ours.add_object_patch(f"diffusion_model.{name}", value)

    def with_the_last(self, x):
        """Keeps `x` without a copy, which is safe under stock, and mixes in the one from the call before."""
        self.kept.append(x)
        return (x + self.kept[max(len(self.kept) - 2, 0)]) / 2

    def compare(self):
        """Ours goes first, so that it meets what its last run left. Returns how many blocks were left to stock."""
        result, status = sample(self.ours), last_status(self.ours)
        self.kept.clear()
        expected = sample(moded(self.ours, "off"))
        assert_differs(expected, self.plain)
        assert_matches(self.mode, result, expected)
        return status["blocks"]["stock"]


@pytest.fixture(params=MODES)
def trial(request):
    return Trial(request.param)


@pytest.mark.parametrize("part", ["", "attn.", "img_mlp.", "img_norm2.", "attn.norm_k."])
def test_a_replaced_forward_leaves_that_block_to_stock(trial, part):
    original = trial.blocks[1].get_submodule(part.rstrip(".")).forward

    def negated(*args, **kwargs):
        result = original(*args, **kwargs)
        return tuple(-x for x in result) if isinstance(result, tuple) else -result

    trial.replace(f"transformer_blocks.1.{part}forward", negated)
    assert trial.compare() == CALLS
    unpatched = moded(trial.stock, trial.mode)
    assert torch.equal(sample(unpatched), trial.plain)
    assert_fast_path(unpatched)


@pytest.mark.parametrize("method", ["_modulate", "_apply_gate"])
def test_a_replaced_helper_method_of_a_block_is_not_run_past(trial, method):
    original = getattr(trial.blocks[1], method)
    trial.replace(f"transformer_blocks.1.{method}", lambda x, *args: original(-x, *args))
    assert trial.compare() == CALLS


def test_a_swapped_part_of_a_block_leaves_that_block_to_stock(trial):
    trial.replace("transformer_blocks.1.img_norm2", torch.nn.Tanh())
    trial.replace("transformer_blocks.1.img_mlp.net.1", torch.nn.Softplus())
    assert trial.compare() == CALLS


def test_a_replaced_inner_forward_of_a_linear_layer_is_called(trial):
    layer, name = trial.blocks[1].img_mlp.net[2], "transformer_blocks.1.img_mlp.net.2"
    original = layer.forward_comfy_cast_weights
    trial.replace(f"{name}.comfy_cast_weights", True)
    trial.replace(f"{name}.forward_comfy_cast_weights", lambda x: -2 * original(x))
    assert trial.compare() == 0


@pytest.mark.skipif(comfy.memory_management.aimdo_enabled, reason="dynamic VRAM keeps the weight that it has loaded")
def test_a_swapped_modulation_weight_is_not_served_from_the_table(trial):
    weight = torch.nn.Parameter(-3 * trial.blocks[1].img_mod[1].weight, requires_grad=False)
    trial.replace("transformer_blocks.1.img_mod.1.weight", weight)
    assert trial.compare() == 0


def test_a_replaced_rope_function_leaves_the_blocks_to_stock(trial, monkeypatch):
    original = source.apply_rope1
    monkeypatch.setattr(source, "apply_rope1", lambda x, table: 3 * original(x, table))
    assert trial.compare() == BLOCKS * CALLS


@pytest.mark.parametrize(("part", "left_to_stock"), [("img_mlp", 4), ("img_mod", 0), ("attn.to_out.0", 0)])
def test_a_hook_that_comes_after_the_first_step_is_called(trial, part, left_to_stock):
    def late(executor, x, timestep, *args, **kwargs):
        if timestep[0] > 0.99:
            return executor(x, timestep, *args, **kwargs)
        with trial.blocks[1].get_submodule(part).register_forward_hook(lambda module, args, out: -3 * out):
            return executor(x, timestep, *args, **kwargs)

    trial.ours = trial.ours.clone()
    trial.ours.add_wrapper(WrappersMP.DIFFUSION_MODEL, late)
    assert trial.compare() == left_to_stock


def test_a_replaced_block_may_keep_its_input(trial):
    original = trial.blocks[1].forward

    def forward(hidden_states, **kwargs):
        return original(hidden_states=trial.with_the_last(hidden_states), **kwargs)

    trial.replace("transformer_blocks.1.forward", forward)
    assert trial.compare() == CALLS


def test_a_replaced_block_may_change_the_timestep_embedding_in_place(trial):
    original = trial.blocks[1].forward
    trial.replace("transformer_blocks.1.forward", lambda temb, **kwargs: original(temb=temb.neg_(), **kwargs))
    assert trial.compare() == CALLS


def test_blocks_in_another_order_keep_their_own_modulation(trial):
    trial.replace("transformer_blocks", torch.nn.ModuleList(reversed(trial.blocks)))
    assert trial.compare() == 0


def test_a_replaced_loop_still_gets_our_block_and_may_keep_its_tensors(trial):
    original = trial.model._forward

    def loop(*args, **kwargs):
        ours = trial.blocks[1].forward
        trial.blocks[1].forward = lambda **call: ours(
            **call | {"hidden_states": trial.with_the_last(call["hidden_states"])}
        )
        try:
            return original(*args, **kwargs)
        finally:
            trial.blocks[1].forward = ours

    trial.replace("_forward", loop)
    assert trial.compare() == 0


def test_a_forward_hook_on_a_block_may_keep_its_output(trial):
    trial.blocks[1].register_forward_hook(lambda module, args, out: (out[0], trial.with_the_last(out[1])))
    assert trial.compare() == 0


def test_a_forward_hook_inside_a_block_leaves_that_block_to_stock(trial):
    trial.blocks[1].img_mlp.register_forward_hook(lambda module, args, out: -out)
    assert trial.compare() == CALLS


@pytest.mark.parametrize("layer", ["img_mod.1", "attn.add_v_proj", "attn.to_out.0"])
def test_a_forward_hook_on_a_linear_layer_is_called(trial, layer):
    trial.blocks[1].get_submodule(layer).register_forward_hook(lambda module, args, out: -2 * out)
    assert trial.compare() == 0


@pytest.mark.parametrize("layer", ["transformer_blocks.1.img_mlp.net.2", "norm_out"])
def test_a_forward_hook_on_a_layer_may_keep_its_input(trial, layer):
    def mix(module, args):
        return 3 * trial.with_the_last(args[0]) - 2 * args[0], *args[1:]

    trial.model.get_submodule(layer).register_forward_pre_hook(mix)
    sample(trial.ours)  # the first-use check calls hooks once more
    trial.kept.clear()
    assert trial.compare() == 0


@pytest.mark.parametrize("before", [True, False], ids=["before speed mode", "after"])
def test_torch_compile_model_is_left_alone_and_named(monkeypatch, before):
    monkeypatch.setattr(torch, "compile", lambda model, **options: model)  # compiling takes minutes
    stock = narrow()
    ours = node("TorchCompileModel", model=stock if before else moded(stock), backend="inductor")
    ours = moded(ours) if before else ours
    assert torch.equal(sample(ours), sample(stock))
    assert_stock_ran(ours, "TorchCompileModel")


def test_a_stock_branch_of_the_same_loader_never_changes():
    stock = narrow()
    expected = follow_stock(stock)
    for mode in (*MODES, "8bit"):
        sample(moded(stock, mode), seed=2)
        status = last_status(stock)
        assert torch.equal(sample(stock), expected)
        assert last_status(stock) == status
        assert not any("forward" in vars(module) for module in stock.model.modules())


@pytest.mark.skipif(not NATIVE, reason="only our kernels use copies")
def test_8bit_copies_never_come_from_a_sibling_s_swapped_layer():
    name, job = "diffusion_model.transformer_blocks.1.img_mlp.net.0.proj", {"steps": 1, "cfg": 1.0}
    expected, base = sample(moded(narrow(), "8bit"), **job), narrow(disable_dynamic=True)
    sibling, layer = base.clone(), copy.deepcopy(base.get_model_object(name))
    layer.weight.data.mul_(-2)
    sibling.add_object_patch(name, layer)
    assert_differs(sample(sibling, **job), expected)
    assert torch.equal(sample(moded(base, "8bit"), **job), expected)


def test_the_sampler_follows_a_model_that_was_patched_in_place():
    stock = narrow()
    first = for_sampling(stock)
    plain = sample(first)
    assert for_sampling(stock) is first
    stock.add_patches({key: patches[0][1] for key, patches in with_lora(stock, lora_file()).patches.items()})
    expected = sample(stock)
    assert_differs(expected, plain)
    assert_matches("fast", sample(for_sampling(stock)), expected)


def test_a_model_that_another_pack_leaked_does_not_stop_the_placement(monkeypatch):
    monkeypatch.setattr(comfy.model_management, "loaded_models", lambda: [None])
    assert memory.vram_budget(comfy.model_management.get_torch_device()) > 0
