"""Takes the 20B model's modulation out of the step: it is a third of the weights, and depends on the timestep alone."""

import torch
from torch import Tensor, nn

from ..host.modules import child, is_plain, layer_at
from ..host.patchers import is_patched, is_repatched, swapped_names
from ..host.sampling import stop_if_cancelled
from ..host.types import Options
from ..linear.formats.protocol import Role
from ..runtime.blocks import layer_name
from ..runtime.context import RunContext
from .layers import MODULATION

MOST_ROWS = 64  # at 4.4 MB each
LOOK_AHEAD = 63  # steps


def as_stock(block: nn.Module, temb: Tensor, batch: int) -> Tensor:
    """One block's modulation, [rows, stream, 6, D]. References at timestep zero double the rows of `temb`."""
    image, text = layer_at(block, "img_mod")(temb), layer_at(block, "txt_mod")(temb[:batch])
    return torch.stack([image, text.repeat(len(temb) // batch, 1)], 1).view(len(temb), 2, 6, -1)


class Modulation:
    """Serves one run from the model's table, which is keyed by the very bytes of the timestep embedding.

    With our kernels each row stands alone, and the whole schedule is computed at the first miss. With stock's
    arithmetic an entry is a whole batch, computed as stock does, because cuBLAS may add up another shape differently.
    """

    def __init__(self, context: RunContext) -> None:
        self._context, self._blocks, self._table = context, context.network.transformer_blocks, context.state.modulation
        self._as_stock = context.policy.stock_arithmetic
        self._foreseen: set[tuple[int, int]] = set()
        patcher = context.patcher
        swapped = any(stream in name for name in swapped_names(patcher) for stream in MODULATION)
        known = all(_is_silu_and_linear(child(block, stream)) for block in self._blocks for stream in MODULATION)
        self.usable = known and not swapped and not is_repatched(patcher)
        names = [layer_name(number, f"{stream}.1") for number in range(len(self._blocks)) for stream in MODULATION]
        self._linears = {
            name: context.decision(name, layer_at(context.network, name), Role.MODULATION)
            for name in (names if self.usable else ())
        }
        self.usable &= all(linear.format for linear in self._linears.values())

        patched = [linear for name, linear in self._linears.items() if self._as_stock and is_patched(patcher, name)]
        # Stock's arithmetic for a LoRA depends on where the layer lives. That changes between runs, and for an 8-bit
        # layer even between the call that loads it and the next.
        self.usable &= not any(linear.format and linear.format.dtype.itemsize == 1 for linear in patched)
        key = (patcher.patches_uuid, context.policy, *(id(linear.layer) for linear in self._linears.values()))
        if patched or context.state.modulation_key != key:
            self._table.clear()
        context.state.modulation_key = key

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
        if self._as_stock:
            return [(raw.tobytes(), temb)]
        return [(row.tobytes(), embedding) for row, embedding in zip(raw, temb.split(1), strict=True)]

    def _schedule(self, temb: Tensor, batch: int, options: Options) -> list[tuple[bytes, Tensor]]:
        """Embeds the coming steps in the shape that ComfyUI will. A wrong guess is only a later miss."""
        sigmas, now = options.get("sample_sigmas"), options.get("sigmas")
        if self._as_stock or sigmas is None or now is None or (len(temb), batch) in self._foreseen:
            return []
        self._foreseen.add((len(temb), batch))
        coming = sigmas[:-1][sigmas[:-1] < now.max()][:LOOK_AHEAD]
        steps = self._context.patcher.model.model_sampling.timestep(coming).float()
        embed, at_zero = self._context.network.time_text_embed, steps.new_zeros(len(temb) - batch)
        embedded = [embed(torch.cat([step.expand(batch), at_zero]), temb)[:1] for step in steps]
        return self._entries(torch.cat(embedded)) if embedded else []

    def _compute(self, missing: dict[bytes, Tensor], batch: int) -> None:
        if self._as_stock:
            for key, temb in missing.items():
                self._table[key] = torch.stack([as_stock(block, temb, batch) for block in self._blocks])
            return
        x = torch.nn.functional.silu(torch.cat(list(missing.values())))[None]
        out = x.new_empty(len(self._blocks), len(missing), len(MODULATION), 6, x.shape[-1])
        for index, linear in enumerate(self._linears.values()):
            stop_if_cancelled()
            self._context.linears.apply(linear, x, out[None, index // 2, :, index % 2].flatten(2))
        self._table.update(zip(missing, out.split(1, dim=1), strict=True))


def _is_silu_and_linear(sequence: nn.Module | None) -> bool:
    if type(sequence) is not nn.Sequential or len(sequence) != 2:
        return False
    silu, layer = sequence
    return type(silu) is nn.SiLU and all(map(is_plain, (sequence, silu, layer)))
