"""Ways in which a later ComfyUI might compute something else. Each changes only stock's code, and passes for it."""

import inspect
import textwrap
import types

import comfy.ldm.qwen_image.model as source
import torch
from models21 import source as source21

Block = source.QwenImageTransformerBlock


def as_comfyuis_own(function, namespace=None):
    """The function as if ComfyUI's source held it, and not another pack's."""
    namespace = namespace or vars(source)
    return types.FunctionType(function.__code__, namespace, None, function.__defaults__, function.__closure__)


def edit_source(monkeypatch, owner, name, changes):
    function, defined = getattr(owner, name), {}
    text = textwrap.dedent(inspect.getsource(function))
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, new)
    exec(compile(text, function.__code__.co_filename, "exec"), function.__globals__, defined)
    monkeypatch.setattr(owner, name, defined[name])


def helper(owner, method, name, change):
    """`method` finds `change(original, ...)` under the name of a helper. All other code still finds the original."""

    def apply(monkeypatch):
        function = getattr(owner, method)
        original = function.__globals__[name]
        namespace = function.__globals__ | {name: lambda *args, **kwargs: change(original, *args, **kwargs)}
        monkeypatch.setattr(owner, method, as_comfyuis_own(function, namespace))

    return apply


def method(name, change):
    def apply(monkeypatch):
        original = getattr(Block, name)
        monkeypatch.setattr(Block, name, as_comfyuis_own(lambda self, *args: change(original, self, *args)))

    return apply


def attention(change):
    return helper(source.Attention, "forward", "optimized_attention_masked", change)


def rope(change):
    return helper(source.Attention, "forward", "apply_rope1", change)


def attention21(change):
    return helper(source21, "block_causal_attention", "optimized_attention", change)


def rope21(change):
    def apply(monkeypatch):
        forward = source21.Attention.forward
        changed = as_comfyuis_own(lambda self, x, pe, *args: forward(self, x, change(pe), *args), vars(source21))
        monkeypatch.setattr(source21.Attention, "forward", changed)

    return apply


def scale_less_one(modulate, norm, x, scale, *args):
    return modulate(norm, x, [rows - 1 for rows in scale], *args)


def without_shift(modulate, self, x, parameters, *args):
    shift, rest = parameters.tensor_split([x.shape[-1]], -1)
    return modulate(self, x, torch.cat([0 * shift, rest], -1), *args)


def references_at_the_step_s_time(modulate, self, x, parameters, split=None):
    return modulate(self, x, parameters if split is None else parameters.chunk(2)[0].repeat(2, 1), split)


def only_its_own_rows(attend, q, k, v, heads, mask, **more):
    seen = slice(-q.shape[1] if mask is None else None, None)
    return attend(q, k[:, seen], v[:, seen], heads, mask=mask, **more)


CHANGES = {
    "no text mask": attention(lambda f, q, k, v, heads, mask, **more: f(q, k, v, heads, None, **more)),
    "another softmax scale": attention(lambda f, q, *args, **more: f(q / 2, *args, **more)),
    "Q and K swapped": attention(lambda f, q, k, *args, **more: f(k, q, *args, **more)),
    "no RoPE": rope(lambda f, x, table: x),
    "RoPE backwards": rope(lambda f, x, table: f(x, table.mT.contiguous())),
    "positions one row late": rope(lambda f, x, table: f(x, table.roll(1, 2))),
    "half the image's gates": method("_apply_gate", lambda f, self, x, *args: f(self, x / 2, *args)),
    "no shift": method("_modulate", without_shift),
    "references at the step's time": method("_modulate", references_at_the_step_s_time),
}
CHANGES_21 = {
    "no causal mask": attention21(lambda f, *args, mask, **more: f(*args, **more)),
    "another softmax scale": attention21(lambda f, q, *args, **more: f(q / 2, *args, **more)),
    "images see only themselves": attention21(only_its_own_rows),
    "no RoPE": rope21(lambda table: torch.eye(2).to(table).expand_as(table).contiguous()),
    "RoPE backwards": rope21(lambda table: table.mT.contiguous()),
    "1 + scale read as scale": helper(
        source21.QwenImage21TransformerBlock, "forward", "_modulated_norm", scale_less_one
    ),
}
