"""Takes the 20B model's modulation out of the step: it is a third of the weights, and depends on the timestep alone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .host import Options
from .linear import Linear
from .placement import is_patched, is_repatched, streams_unrounded
from .plan import AS_STOCK, Plan
from .precision import Role
from .weights import storage

LAYERS = ("img_mod.1", "txt_mod.1")
MOST_ROWS = 96  # at 4.4 MB each
LOOK_AHEAD = 64  # steps


class Modulation:
    """Serves one run from the engine's table, which is keyed by the very bytes of the timestep embedding.

    With our kernels each row stands alone, and the whole schedule is computed at the first miss. With stock's
    arithmetic the entry is a whole batch, computed as stock does, because cuBLAS may add up another shape differently.
    """

    def __init__(self, plan: Plan, model: Any) -> None:
        self._plan, self._model = plan, model
        self._table = plan.engine.modulation
        self._layers: dict[int, Sequence[Linear] | None] = {}
        self._temb: Tensor | None = None
        self._keys: list[bytes] = []
        self._pending: dict[bytes, Tensor] = {}  # the embeddings that a block computes when it misses one
        self._foreseen: set[tuple[int, int]] = set()

        replaced = [(name, id(patch)) for name, patch in plan.patcher.object_patches.items() if "_mod" in name]
        key = (plan.patcher.patches_uuid, plan.settings.mode, plan.stock_arithmetic, plan.dtype, replaced)
        # Stock's arithmetic for a LoRA depends on where the layer lives, which can change between runs.
        fleeting = plan.stock_arithmetic and any("_mod." in str(name) for name in plan.patcher.patches)
        if plan.engine.modulation_key != repr(key) or fleeting:
            self._table.clear()
        plan.engine.modulation_key = repr(key)

    def stage(self, index: int, block: Any, temb: Tensor, batch: int, options: Options) -> Tensor:
        """The block's modulation in the arena, as [rows of `temb`, stream, 6, D]."""
        out = self._plan.arena.take("modulation", (len(temb), 2, 6, temb.shape[1]), temb.dtype)
        if index not in self._layers:
            self._layers[index] = self._plan_layers(index, block)
        layers = self._layers[index]
        if layers is None:
            return out.copy_(_as_stock(block, temb, batch))
        if temb is not self._temb:
            self._look_up(temb, batch, options)
        if any(index not in self._table[key] for key in self._keys):
            self._compute(index, block, layers, temb, batch)
        self._plan.ops.count("modulation")
        return torch.cat([self._table[key][index] for key in self._keys], out=out)

    def _plan_layers(self, index: int, block: Any) -> Sequence[Linear] | None:
        """None if the block's results cannot be kept."""
        plan, layers = self._plan, []
        for name, module in zip(LAYERS, (block.img_mod[1], block.txt_mod[1]), strict=True):
            name = f"transformer_blocks.{index}.{name}"
            layer, stored = plan.linear(name, module, Role.TEXT, short=True), storage(module)
            rounded_later = stored is not None and stored.eight_bit and is_patched(plan.patcher, name)
            foreign = layer.opaque not in (None, AS_STOCK)
            if foreign or is_repatched(plan.patcher) or (plan.stock_arithmetic and rounded_later):
                return None
            layers.append(layer._replace(unrounded=streams_unrounded(plan.settings, plan.patcher, name, module)))
        return layers

    def _look_up(self, temb: Tensor, batch: int, options: Options) -> None:
        entries = self._entries(temb)
        self._temb, self._keys, self._pending = temb, [key for key, _ in entries], dict(entries)
        if any(key not in self._table for key in self._keys):
            if sum(len(rows) for blocks in self._table.values() for rows in list(blocks.values())[:1]) > MOST_ROWS:
                self._table.clear()
            if not self._plan.stock_arithmetic and (len(temb), batch) not in self._foreseen:
                self._foreseen.add((len(temb), batch))
                self._pending |= self._schedule(temb, batch, options)
        for key in self._pending:
            self._table.setdefault(key, {})

    def _entries(self, temb: Tensor) -> list[tuple[bytes, Tensor]]:
        raw = temb.contiguous().view(torch.uint8).cpu().numpy()
        if self._plan.stock_arithmetic:
            return [(raw.tobytes(), temb)]
        return [(row.tobytes(), embedding) for row, embedding in zip(raw, temb.split(1), strict=True)]

    def _schedule(self, temb: Tensor, batch: int, options: Options) -> dict[bytes, Tensor]:
        """Embeds the coming steps in the shape that the host will. A wrong guess is only a later miss."""
        sigmas, now = options.get("sample_sigmas"), options.get("sigmas")
        if sigmas is None or now is None:
            return {}
        coming = sigmas[:-1][sigmas[:-1] < now.max()][:LOOK_AHEAD]
        steps = self._plan.patcher.model.model_sampling.timestep(coming).float()
        at_zero = steps.new_zeros(len(temb) - batch)
        embedded = [self._model.time_text_embed(torch.cat([step.expand(batch), at_zero]), temb)[:1] for step in steps]
        return dict(self._entries(torch.cat(embedded))) if embedded else {}

    def _compute(self, index: int, block: Any, layers: Sequence[Linear], temb: Tensor, batch: int) -> None:
        if self._plan.stock_arithmetic:
            self._table[self._keys[0]][index] = _as_stock(block, temb, batch)
            return
        missing = [key for key in self._pending if index not in self._table[key]]
        x = torch.nn.functional.silu(torch.cat([self._pending[key] for key in missing]))[None]
        out = x.new_empty(len(missing), 2, 6, x.shape[-1])
        for stream, layer in enumerate(layers):
            self._plan.products.apply(layer, x, out[None, :, stream].flatten(2))
        for key, row in zip(missing, out.split(1), strict=True):
            self._table[key][index] = row


def _as_stock(block: Any, temb: Tensor, batch: int) -> Tensor:
    """References at timestep zero double `temb`, but only for the image stream."""
    image, text = block.img_mod(temb), block.txt_mod(temb[:batch])
    return torch.stack([image, text.repeat(len(temb) // batch, 1)], 1).unflatten(-1, (6, -1))
