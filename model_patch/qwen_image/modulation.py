"""Takes the 20B model's modulation out of the step: it is a third of the weights, and depends on the timestep alone."""

from typing import Any

import comfy.model_management
import torch
from torch import Tensor

from ..host.layers import storage
from ..host.modules import is_plain, swapped_names
from ..host.version import Options
from ..linear.decision import Role
from ..runtime.context import Plan
from ..runtime.placement import is_patched, is_repatched, streams_unrounded

STREAMS = ("img_mod", "txt_mod")
MOST_ROWS = 64  # at 4.4 MB each
LOOK_AHEAD = 63  # steps


def layer_names(model: Any) -> list[str]:
    return [f"transformer_blocks.{i}.{stream}.1" for i in range(len(model.transformer_blocks)) for stream in STREAMS]


def as_stock(block: Any, temb: Tensor, batch: int) -> Tensor:
    """One block's modulation, [rows, stream, 6, D]. References at timestep zero double the rows of `temb`."""
    image, text = block.img_mod(temb), block.txt_mod(temb[:batch])
    return torch.stack([image, text.repeat(len(temb) // batch, 1)], 1).view(len(temb), 2, 6, -1)


class Modulation:
    """Serves one run from the engine's table, which is keyed by the very bytes of the timestep embedding.

    With our kernels each row stands alone, and the whole schedule is computed at the first miss. With stock's
    arithmetic an entry is a whole batch, computed as stock does, because cuBLAS may add up another shape differently.
    """

    def __init__(self, plan: Plan, model: Any) -> None:
        self._plan, self._model, self._table = plan, model, plan.engine.modulation
        self._foreseen: set[tuple[int, int]] = set()
        patcher = plan.patcher
        sequences = [block._modules.get(stream) for block in model.transformer_blocks for stream in STREAMS]
        swapped = any(stream in name for name in swapped_names(patcher) for stream in STREAMS)
        self.usable = not is_repatched(patcher) and not swapped and all(map(_is_known, sequences))
        self._layers = dict(zip(layer_names(model), (s[1] for s in sequences), strict=True)) if self.usable else {}

        patched = [layer for name, layer in self._layers.items() if plan.stock_arithmetic and is_patched(patcher, name)]
        # Stock's arithmetic for a LoRA depends on where the layer lives. That changes between runs, and for an 8-bit
        # layer even between the call that loads it and the next.
        self.usable &= not any((stored := storage(layer)) and stored.eight_bit for layer in patched)
        key = (patcher.patches_uuid, plan.signature, *map(id, self._layers.values()))
        if patched or plan.engine.modulation_key != key:
            self._table.clear()
        plan.engine.modulation_key = key

    def fill(self, out: Tensor, temb: Tensor, batch: int, options: Options) -> None:
        """Writes every block's modulation into `out`, which is [blocks, rows, stream, 6, D]."""
        wanted = self._entries(temb)
        if any(key not in self._table for key, _ in wanted):
            if sum(entry.shape[1] for entry in self._table.values()) > MOST_ROWS:
                self._table.clear()
            coming = self._schedule(temb, batch, options)
            self._compute({key: rows for key, rows in (*wanted, *coming) if key not in self._table}, batch)
        torch.cat([self._table[key] for key, _ in wanted], 1, out=out)

    def _entries(self, temb: Tensor) -> list[tuple[bytes, Tensor]]:
        raw = temb.contiguous().view(torch.uint8).cpu().numpy()
        if self._plan.stock_arithmetic:
            return [(raw.tobytes(), temb)]
        return [(row.tobytes(), embedding) for row, embedding in zip(raw, temb.split(1), strict=True)]

    def _schedule(self, temb: Tensor, batch: int, options: Options) -> list[tuple[bytes, Tensor]]:
        """Embeds the coming steps in the shape that the host will. A wrong guess is only a later miss."""
        sigmas, now = options.get("sample_sigmas"), options.get("sigmas")
        if self._plan.stock_arithmetic or sigmas is None or now is None or (len(temb), batch) in self._foreseen:
            return []
        self._foreseen.add((len(temb), batch))
        coming = sigmas[:-1][sigmas[:-1] < now.max()][:LOOK_AHEAD]
        steps = self._plan.patcher.model.model_sampling.timestep(coming).float()
        at_zero = steps.new_zeros(len(temb) - batch)
        embedded = [self._model.time_text_embed(torch.cat([step.expand(batch), at_zero]), temb)[:1] for step in steps]
        return self._entries(torch.cat(embedded)) if embedded else []

    def _compute(self, missing: dict[bytes, Tensor], batch: int) -> None:
        plan, blocks = self._plan, self._model.transformer_blocks
        if plan.stock_arithmetic:
            for key, temb in missing.items():
                self._table[key] = torch.stack([as_stock(block, temb, batch) for block in blocks])
            return
        x = torch.nn.functional.silu(torch.cat(list(missing.values())))[None]
        out = x.new_empty(len(blocks), len(missing), len(STREAMS), 6, x.shape[-1])
        for index, (name, module) in enumerate(self._layers.items()):
            comfy.model_management.throw_exception_if_processing_interrupted()
            layer = plan.linear(name, module, Role.TEXT, short=True)
            if streams_unrounded(plan.settings, plan.patcher, name, module):
                layer = layer._replace(unrounded=True)
            plan.products.apply(layer, x, out[None, index // 2, :, index % 2].flatten(2))
        self._table.update(zip(missing, out.split(1, dim=1), strict=True))


def _is_known(sequence: Any) -> bool:
    if type(sequence) is not torch.nn.Sequential or len(sequence) != 2:
        return False
    silu, layer = sequence._modules.values()
    return type(silu) is torch.nn.SiLU and all(map(is_plain, (sequence, silu, layer))) and storage(layer) is not None
