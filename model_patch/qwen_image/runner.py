"""Puts our block into ComfyUI's own loop over the 20B model, for the length of one forward."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import comfy.model_management
import torch
from torch import Tensor

from ...kernels import probes
from ...kernels.backend import Refusal
from ..host import modules as foreign
from ..host import version as host
from ..host.overrides import overriding
from ..runtime import check
from ..runtime.context import Plan
from . import block as dual_block
from . import layers as dual_layers
from . import modulation
from .block import Block
from .buffers import Call, Frame

STREAMS = ("encoder_hidden_states", "hidden_states")  # in the order that a block returns them
REPLACEMENTS = "patches_replace.dit"
BLOCK_HOOKS = ("double_block", REPLACEMENTS)  # these see a block's inputs and outputs
HONOURED_HOOKS = (*BLOCK_HOOKS, "post_input")
INEXACT = "this PyTorch or comfy-kitchen rounds differently from the kernel, and mode exact keeps stock's bits"


class Admitted(NamedTuple):
    """A call that the fast block can take."""

    call: Call
    frame: Frame
    setting: tuple[object, ...]  # what else the frame was made for
    kind: tuple[object, ...]  # of input, for the first-use check
    lend: bool  # nobody keeps a block's inputs or outputs, so blocks may pass the arena's own buffers along
    tabled: bool  # the frame already holds every block's modulation


class DualStream:
    layer_roles = staticmethod(dual_layers.roles)
    modulation_layers = staticmethod(modulation.layer_names)

    def __init__(self, plan: Plan, model: Any) -> None:
        self._plan, self._model = plan, model
        self._home = sys.modules[type(model).__module__]
        self._count = len(model.transformer_blocks)
        self._blocks: dict[int, Block | Refusal] = {}
        self._modulation = modulation.Modulation(plan, model)
        self._interference = foreign.Interference(model.transformer_blocks)
        self._missing = self._refusal = host.missing_from(self._home, "apply_rope1", "optimized_attention_masked")
        self._half_fma = (
            not (self._missing or foreign.replaced_in(self._home, "apply_rope1")) and self._settle_rounding()
        )
        self._trusted = False
        self._last: Admitted | None = None

    def forward(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        blocks = list(self._model.transformer_blocks)
        self._refusal = self._missing or foreign.replaced_in(self._home, "apply_rope1")
        if self._interference.changed():
            self._blocks.clear()
            self._modulation = modulation.Modulation(self._plan, self._model)
        # Only the host's own loop is known to leave a block's arguments alone, and to drop its outputs at once.
        self._trusted = foreign.is_own_method(self._model, "_forward") and not any(map(foreign.is_watched, blocks))
        self._last = None
        ours = [(block, partial(self._block, index, block, block.forward)) for index, block in enumerate(blocks)]
        with overriding("forward", ours):
            return executor(*args, **kwargs)

    def close(self) -> None:
        self._last = None

    def _settle_rounding(self) -> bool:
        plan, width = self._plan, self._model.inner_dim
        if plan.settings.mode != "exact" or not plan.settings.native_kernels or plan.unavailable:
            return False
        if not probes.norm_is_exact(plan.device, plan.dtype, width):
            plan.ops.off["norm_modulate"] = INEXACT
        half_fma = probes.exact_rope_rounding(plan.device, plan.dtype, width, self._home.apply_rope1)
        if half_fma is None:
            plan.ops.off["qk_norm_rope"] = INEXACT
        return bool(half_fma)

    def _block(self, index: int, module: Any, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        comfy.model_management.throw_exception_if_processing_interrupted()
        if index not in self._blocks:
            self._blocks[index] = dual_layers.bind(self._plan, index, self._count, module, stock, self._home.__name__)
        block = self._refusal or self._blocks[index]
        outcome = block if isinstance(block, Refusal) else self._checked(block, stock, args, kwargs)
        if not isinstance(outcome, Refusal):
            return outcome
        self._plan.ops.count("block", outcome)
        self._take_back(kwargs)  # this may be foreign code, which can keep its inputs or change them
        return stock(*args, **kwargs)

    def _take_back(self, kwargs: dict[str, Any]) -> None:
        """Swaps copies in for the buffers that the last frame lent, and retires that frame."""
        if self._last is not None:
            kwargs.update({name: kwargs[name].clone() for name in STREAMS if name in kwargs})
        self._last = None

    def _admit(self, block: Block, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Admitted | Refusal:
        plan, last = self._plan, self._last
        if refusal := host.argument_refusal(kwargs, Call._fields):
            return refusal
        if args or not all(name in kwargs for name in Call._fields[:-1]):
            return Refusal("the block is called in a way that ComfyUI's own loop does not use", host.UPDATE)
        options = kwargs["transformer_options"]  # a hook may add other hooks between two blocks
        hooks = host.hook_names(options)
        setting = (block.pads_text, "optimized_attention_override" in options, *hooks)
        if last and last.setting == setting and _continues(last.call, call := Call(**kwargs)):
            return last._replace(call=call)
        self._take_back(kwargs)
        call = Call(**kwargs)
        if refusal := _input_refusal(plan, call) or host.hook_refusal(options, HONOURED_HOOKS):
            return refusal

        frame = Frame(plan, self._model, self._home, call, block.pads_text, self._half_fma)
        undisturbed = self._trusted and REPLACEMENTS not in hooks  # a replacement may change any argument, in place
        tabled = undisturbed and self._modulation.usable
        if tabled:
            self._modulation.fill(frame.modulation, call.temb, len(call.hidden_states), options)
        kind = (frame.mask is None, call.timestep_zero_index is None, frame.attention.chosen, tabled, *hooks)
        lend = self._trusted and not any(hook in BLOCK_HOOKS for hook in hooks)
        admitted = Admitted(call, frame, setting, kind, lend, tabled)
        self._last = admitted if undisturbed else None
        return admitted

    def _checked(self, block: Block, stock: Any, args: Any, kwargs: Any) -> Sequence[Tensor] | Refusal:
        admitted = self._admit(block, args, kwargs)
        if isinstance(admitted, Refusal):
            return admitted
        plan, call = self._plan, admitted.call
        kind = (plan.signature, block.kind, admitted.kind)
        if refusal := plan.engine.verdicts.get(kind):
            self._blocks[block.number] = refusal  # or each of its calls would lay out a frame for nothing
            return refusal
        if kind in plan.engine.verdicts:
            return self._run(block, admitted)
        given = {name: kwargs[name].clone() for name in STREAMS}
        kwargs.update(given)  # ours may overwrite the originals, which stock still needs if the check fails
        ours = partial(self._run, block, admitted._replace(call=call._replace(**given), lend=False))
        return check.first_use(
            plan, kind, lambda: [*given.values()], ours, partial(stock, **kwargs), block.own_layers, block.coarse
        )

    def _run(self, block: Block, admitted: Admitted) -> Sequence[Tensor]:
        call, frame = admitted.call, admitted.frame
        frame.load(call)
        if admitted.tabled:
            self._plan.ops.count("modulation")
        else:
            frame.modulation[block.number] = modulation.as_stock(block.module, call.temb, len(call.hidden_states))
        dual_block.forward(self._plan, block, frame)
        lend = admitted.lend and block.number != frame.last_block
        return frame.outputs if lend else tuple(x.clone() for x in frame.outputs)


def _continues(last: Call, call: Call) -> bool:
    """Whether `call` is the next block's in the same loop, so that the frame fits it too."""
    same_streams = all(a.shape == b.shape and a.dtype == b.dtype for a, b in zip(last[:2], call[:2], strict=True))
    return same_streams and all(a is b for a, b in zip(last[2:], call[2:], strict=True))


def _input_refusal(plan: Plan, call: Call) -> Refusal | None:
    image, text, table = call.hidden_states, call.encoder_hidden_states, call.image_rotary_emb
    batch, rows = len(image), image.shape[1] + text.shape[1]
    usual = (
        image.dtype == text.dtype == call.temb.dtype == plan.dtype
        and image.device == plan.device
        and len(text) == batch
        and text.shape[1] > 0
        and call.temb.shape == (batch * (1 if call.timestep_zero_index is None else 2), image.shape[2])
        and isinstance(table, Tensor)
        and table.shape[1:3] == (1, rows)
    )
    if not usual:
        return Refusal("a patch gives the block inputs of unusual shapes or types", "Remove the node that adds it.")
    return host.GRADIENTS if torch.is_grad_enabled() else None
