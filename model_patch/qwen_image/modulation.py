"""Takes the 20B model's modulation out of the step: it is a third of the weights, and depends on the timestep alone."""

from collections.abc import Hashable

import torch
from torch import Tensor, nn

from ..host.layers import has_foreign_functions
from ..host.modules import child, is_unmodified, layer_at
from ..host.patchers import is_patched, is_patched_mid_run, swapped_names
from ..host.sampling import stop_if_cancelled
from ..host.types import Options
from ..linear.apply import why_own_forward
from ..linear.decision import Decision
from ..linear.formats.protocol import Role
from ..runtime.blocks import layer_name
from ..runtime.context import RunContext
from ..runtime.fingerprint import fingerprint
from .layers import MODULATION
from .step_modulation import StepModulation

LOOK_AHEAD = 63  # steps; with the present one they fill one tile of the kernel
MAX_AT_ONCE = 64  # different timesteps in one batch


def as_stock(block: nn.Module, temb: Tensor, batch: int) -> Tensor:
    """One block's modulation, [rows, stream, 6, D]. References at timestep zero double the rows of `temb`."""
    image, text = layer_at(block, "img_mod")(temb), layer_at(block, "txt_mod")(temb[:batch])
    return torch.stack([image, text.repeat(len(temb) // batch, 1)], 1).view(len(temb), 2, 6, -1)


class Modulation:
    """Serves one run. Results are keyed by the very bytes of the timestep embedding.

    With our kernels each row stands alone, so the schedule is computed at the first miss, into the model's table.
    With stock's arithmetic a result serves only the other passes of its step.
    """

    def __init__(self, context: RunContext) -> None:
        self._context, self._blocks, self._table = context, context.network.transformer_blocks, context.state.modulation
        self._by_step: StepModulation | None = None
        self._looked_ahead: set[Hashable] = set()
        patcher = context.patcher
        swapped = any(stream in name for name in swapped_names(patcher) for stream in MODULATION)
        known = all(_is_silu_and_linear(child(block, stream)) for block in self._blocks for stream in MODULATION)
        self._known = known and not swapped and not is_patched_mid_run(patcher)
        names = [layer_name(number, f"{stream}.1") for number in range(len(self._blocks)) for stream in MODULATION]
        self._linears = {
            name: context.decision(name, layer_at(context.network, name), Role.MODULATION)
            for name in (names if self._known else ())
        }
        if unread := why_own_forward([linear for linear in self._linears.values() if linear.format is None]):
            context.report.count("modulation", unread)
            self._known = False
        if context.policy.stock_arithmetic:
            self._by_step = StepModulation(context, list(self._linears.values()))
            # Stock rounds a LoRA into a quantised layer only after the call that loads it, so two passes may differ.
            patched = [linear.format for name, linear in self._linears.items() if is_patched(patcher, name)]
            self._known &= not any(format and format.is_quantized for format in patched)
        elif self._known:
            shape = (len(self._blocks), len(MODULATION), 6, context.network.inner_dim)
            self._table.begin(self._cache_key(), shape, context.policy.dtype)

    @property
    def usable(self) -> bool:
        """Asked at each forward, since another pack may give a layer a weight function for a single pass."""
        return self._known and not any(has_foreign_functions(linear.layer) for linear in self._linears.values())

    def linears_of(self, number: int) -> list[Decision]:
        """A block's, for the image and for the text."""
        return [self._linears[layer_name(number, f"{stream}.1")] for stream in MODULATION]

    def fill(self, out: Tensor, temb: Tensor, batch: int, options: Options) -> None:
        """Writes every block's modulation into `out`, which is [blocks, rows, stream, 6, D]."""
        if self._by_step is not None:
            self._by_step.fill(out, temb, batch, (batch, *_keys(temb)))
            return
        for start in range(0, len(temb), MAX_AT_ONCE):
            rows = temb[start : start + MAX_AT_ONCE]
            keys = _keys(rows)
            if not all(key in self._table for key in keys):
                self._compute(torch.cat([rows, *self._next_embeddings(temb, batch, options)]), keys)
            for index, key in enumerate(keys, start):
                out[:, index] = self._table.get(key)

    def _cache_key(self) -> Hashable:
        """All that the rows depend on."""
        context, layers = self._context, [linear.layer for linear in self._linears.values()]
        loras = [context.loras.cache_key_of(name) for name in self._linears]
        return context.patcher.patches_uuid, context.policy, *map(id, layers), *loras, fingerprint(layers)

    def _next_embeddings(self, temb: Tensor, batch: int, options: Options) -> list[Tensor]:
        """Embeds the coming steps in the shape that ComfyUI will. A wrong guess is only a later miss."""
        sigmas, now = options.get("sample_sigmas"), options.get("sigmas")
        if sigmas is None or now is None:
            return []
        now, midpoints = now.max(), sigmas[:-2].log().lerp(sigmas[1:-1].log(), 0.5).exp()  # where `dpm_2` also stops
        series = next((x for x in (sigmas[:-1], midpoints) if bool(torch.isclose(x.to(now), now).any())), None)
        if series is None:
            return []
        position = int((series > now).sum()) // LOOK_AHEAD
        if (attempt := (series is midpoints, position, len(temb), batch)) in self._looked_ahead:
            return []
        self._looked_ahead.add(attempt)
        steps = self._context.patcher.model.model_sampling.timestep(series[series < now][:LOOK_AHEAD]).float()
        embed, at_zero = self._context.network.time_text_embed, steps.new_zeros(len(temb) - batch)
        return [embed(torch.cat([step.expand(batch), at_zero]), temb.clone())[:1] for step in steps]

    def _compute(self, embeddings: Tensor, needed: list[bytes]) -> None:
        missing = {key: row for key, row in zip(_keys(embeddings), embeddings, strict=True) if key not in self._table}
        x = torch.nn.functional.silu(torch.stack(list(missing.values())))[None]
        out = x.new_empty(len(missing), len(self._blocks), len(MODULATION), 6, x.shape[-1])
        for index, linear in enumerate(self._linears.values()):
            stop_if_cancelled()
            self._context.linears.apply(linear, x, out[None, :, index // 2, index % 2].flatten(2))
        self._table.put(list(missing), out, keep=needed)


def _keys(temb: Tensor) -> list[bytes]:
    return [row.tobytes() for row in temb.contiguous().view(torch.uint8).cpu().numpy()]


def _is_silu_and_linear(sequence: nn.Module | None) -> bool:
    if type(sequence) is not nn.Sequential or len(sequence) != 2:
        return False
    silu, layer = sequence
    return type(silu) is nn.SiLU and is_unmodified(sequence) and is_unmodified(silu) and is_unmodified(layer, ("",))
