"""A prompt up to the end of its last picture. The decoder is causal, so prompts that start alike share that work."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..graphs.retained import Layout, RetainedTensors, size_of
from ..host.memory import vram_budget

LARGEST_SHARE = 4  # a prefix that would take more than a quarter of the card is not kept
BY_ROW = (
    "attention_mask",
    "embeds",
    "position_ids",
)  # arguments of the decoder that have the rows on their second axis
PICTURES = ("visual_pos_masks", "deepstack_embeds")
SETTINGS = ("intermediate_output", "final_layer_norm_intermediate", "dtype")
Outputs = tuple[Tensor | None, ...]  # of the decoder; each has its rows on the last axis but one


class DecoderInputs(NamedTuple):
    """The arguments of ComfyUI's decoder, for a prompt with pictures."""

    arguments: dict[str, Any]
    prefix_rows: int

    @classmethod
    def of(cls, args: tuple[Any, ...], arguments: dict[str, Any]) -> "DecoderInputs | None":
        """None unless it is one sequence that hides no token, and every argument is known."""
        if args != (None,) or arguments.keys() != {*BY_ROW, *PICTURES, *SETTINGS, "embeds_info", "num_tokens"}:
            return None
        pictures, mask = arguments["visual_pos_masks"], arguments["attention_mask"]
        if pictures is None or mask is None or len(mask) != 1 or not mask.all() or pictures[0, -1]:
            return None
        return cls(arguments, int(pictures[0].nonzero().max()) + 1)

    @property
    def later_rows(self) -> int:
        return int(self.arguments["embeds"].shape[1]) - self.prefix_rows

    @property
    def settings(self) -> Hashable:
        return repr([self.arguments[name] for name in SETTINGS])

    @property
    def prefix(self) -> list[Tensor]:
        """All that the decoder reads of it."""
        rows = [self.arguments[name][:, : self.prefix_rows] for name in ("embeds", "position_ids", "visual_pos_masks")]
        return [*rows, *self.arguments["deepstack_embeds"]]

    @property
    def after_prefix(self) -> dict[str, Any]:
        later = {name: self.arguments[name][:, self.prefix_rows :] for name in BY_ROW}
        return self.arguments | later | dict.fromkeys(PICTURES) | {"embeds_info": [], "num_tokens": [self.later_rows]}


class SharedPrefix:
    """The last one: its inputs, each block's keys and values, and its rows of the decoder's outputs."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._cache, self._outputs = device, RetainedTensors(device), RetainedTensors(device)
        self._key: Hashable = None  # what else it depends on; None until it is whole

    def resume(self) -> None:
        """Comes before the encoder's weights load, which on a small card would evict it."""
        if not (self._cache.resume() and self._outputs.resume()):
            self._key = None

    def suspend(self) -> None:
        self._cache.suspend()
        self._outputs.suspend()

    def clear(self) -> None:
        self._key = None
        self._cache.clear()
        self._outputs.clear()

    def holds(self, key: Hashable, prompt: DecoderInputs) -> bool:
        kept, given = self._cache.tensors[1:], prompt.prefix
        if (key, prompt.settings) != self._key or _layouts(kept) != _layouts(given):
            return False
        return all(map(torch.equal, kept, given))

    def read(self, decode: Callable[[Tensor], Outputs]) -> Outputs:
        """`decode` gets the keys and values, and runs the later rows."""
        first = iter(self._outputs.tensors)
        outputs = decode(self._cache.tensors[0])
        return tuple(None if later is None else torch.cat([next(first), later], -2) for later in outputs)

    def fill(
        self, key: Hashable, prompt: DecoderInputs, layout: Layout, decode: Callable[[Tensor | None], Outputs]
    ) -> Outputs:
        """`decode` gets room of that layout for the keys and values, if there is any, and runs all rows."""
        self._key, layouts = None, [layout, *_layouts(prompt.prefix)]
        if sum(map(size_of, layouts)) > vram_budget(self._device) // LARGEST_SHARE:
            return decode(None)
        keys_values, *inputs = self._cache.allocate(layouts)
        _copy(prompt.prefix, inputs)  # the decoder may write into its input
        outputs = decode(keys_values)
        first = [output[..., : prompt.prefix_rows, :] for output in outputs if output is not None]
        _copy(first, self._outputs.allocate(_layouts(first)))
        self._key = key, prompt.settings
        return outputs


def _layouts(tensors: Sequence[Tensor]) -> list[Layout]:
    return [(tensor.shape, tensor.dtype) for tensor in tensors]


def _copy(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)
