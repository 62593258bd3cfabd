"""One frozen decision for each linear layer: which module runs, in what arithmetic, and why not in a faster one."""

from dataclasses import dataclass, replace

from ...kernels.backend import Refusal
from ...kernels.formats import ROTATION_GROUP, Format, LowRank
from ..host.modules import is_unmodified
from ..host.residency import WeightSource
from ..host.types import Layer
from .formats import recognise, why_unknown
from .formats.converted import Converted, QuantizedCopy
from .formats.protocol import LayerUse, Role, Rounding, WeightFormat
from .policy import Policy

FORWARD_REPLACED = Refusal(
    "a linear layer has its own forward, such as a bypass LoRA's", "Load LoRAs with the ordinary Load LoRA node."
)
NATIVE = Refusal("comfy-kitchen multiplies by this file's weights on the card's own tensor cores, outside graphs")
AS_STOCK = Refusal("stock's own quantised layers run, to keep its arithmetic", "Use mode fast with native_kernels on.")
NO_RAM = Refusal(
    "too little RAM is free for 8-bit copies of the layers, so they run as in mode fast",
    "Free some RAM, or use an 8-bit file with plain LoRAs, which needs no copies.",
)
PLACED_BY_ANOTHER_PACK = Refusal(
    "another node pack places the model's layers, and 8-bit copies would escape it, so they run as in mode fast",
    "Use an 8-bit or GGUF file, which needs no copies, or remove that node.",
)
PATCHED_MID_RUN = Refusal(
    "ComfyUI patches the weights during the run, as it does for hook LoRAs and for offloading without dynamic VRAM",
    "Use ordinary LoRAs, and leave dynamic VRAM on.",
)


@dataclass(frozen=True)
class Decision:
    original: Layer  # the model's own layer
    role: Role
    format: WeightFormat | None  # of `layer`
    size: int = 0  # of the original's weight on the card, in bytes
    copy: QuantizedCopy | None = None
    input_format: Format | None = None  # None keeps the input in 16 bits
    few_rows: bool = False  # takes the kernel that is made for those
    why_own_forward: Refusal | None = None  # why the layer's own forward runs
    why_16_bit: Refusal | None = None  # though the mode asks for 8
    wants_copy: Format | None = None  # the format of a copy that would serve the mode better
    rounds_to_8_bits: bool = False  # we or stock do, so the two may differ by that much
    patch_is_rounded: bool = False  # into its 8-bit weight, on some calls or all
    lora_in_16_bits: bool = False  # while it streams, its LoRA is not rounded into the 8-bit weight
    lora: LowRank | None = None  # beside the weight, where ComfyUI does not add it

    @property
    def layer(self) -> Layer:
        """The one whose weights are read."""
        return self.original if self.copy is None else self.copy

    @property
    def source(self) -> WeightSource:
        extra_tensors = self.lora[:3] if self.lora else ()
        return (
            WeightSource(self.layer)
            if self.format is None
            else WeightSource(self.layer, self.format.tensors, extra_tensors)
        )

    @property
    def layout(self) -> tuple[object, ...]:
        """Two decisions with one layout launch the same kernels, and differ only in addresses."""
        arithmetic = self.format, self.input_format, self.few_rows, self.rounds_to_8_bits, self.lora is not None
        return type(self.layer).__qualname__, *arithmetic, self.why_own_forward, self.why_16_bit

    @property
    def is_stale(self) -> bool:
        """Whether a hook, a forward or a class of another pack's has come to the layer since, or gone."""
        own_format = self.format if self.copy is None else None  # only ComfyUI's own layers are ever copied
        return (self.why_own_forward is FORWARD_REPLACED) == (
            own_format.is_unmodified if own_format else is_unmodified
        )(self.original)

    def with_copy(self, copy: QuantizedCopy) -> "Decision":
        converted = replace(self, format=Converted(copy.format), copy=copy, input_format=copy.format)
        return replace(converted, why_16_bit=None, wants_copy=None)

    def with_lora(self, lora: LowRank) -> "Decision":
        """For few rows, adding the LoRA to the product is cheaper than adding it to the weight."""
        if self.why_own_forward not in (None, NATIVE):  # the layer gets it through its weight function
            return self
        return replace(self, lora=lora, few_rows=not self.role.many_rows)

    def patched_at_each_call(self, policy: Policy) -> "Decision":
        """ComfyUI then hands over 16-bit weights, so quantising the input would only lose precision."""
        wanted = self.role.wants_8_bits(policy.mode)
        why_own_forward = self.format.why_own_forward_if_patched if self.format else None
        if why_own_forward and self.role is not Role.MODULATION and not self.why_own_forward:
            why_16_bit = why_own_forward if wanted else None
            return Decision(
                self.original, self.role, self.format, why_own_forward=why_own_forward, why_16_bit=why_16_bit
            )
        if self.copy is not None or self.input_format is None:
            return self
        return replace(self, input_format=None, why_16_bit=PATCHED_MID_RUN if wanted else None)


def decide(policy: Policy, layer: Layer, role: Role, patched: bool, dynamic: bool) -> Decision:
    """`patched` says that ComfyUI adds a LoRA or another patch to the weights, and `dynamic` how it loads them."""
    format, wanted = recognise(layer, dynamic), role.wants_8_bits(policy.mode)
    why_own_forward = why_unknown(layer) if format is None else _why_own_forward(policy, layer, format, dynamic)
    if why_own_forward or format is None or policy.stock_arithmetic or policy.card is None:
        why_16_bit = policy.why_no_kernels or why_own_forward if wanted else None
        return Decision(layer, role, format, why_own_forward=why_own_forward, why_16_bit=why_16_bit)

    input_format, needs_copy, native = format.choose(LayerUse(policy.mode, role, patched, policy.card))
    patch_is_rounded = patched and format.patch_rounding is not Rounding.NONE
    # On a 16-bit weight cuBLAS is as fast as our kernel, which gains only by joining layers or by keeping rows apart.
    pays = format.is_quantized or role is Role.MODULATION or (role is Role.TEXT_QKV and policy.fuse_text_qkv)
    rounds = bool(input_format or format.stock_quantizes_input or patch_is_rounded)
    size = format.size(layer)
    decision = Decision(layer, role, format, size, few_rows=pays and not role.many_rows)
    decision = replace(decision, rounds_to_8_bits=rounds, patch_is_rounded=patch_is_rounded)
    if native:
        return replace(decision, why_own_forward=NATIVE)
    if needs_copy:
        wants_copy = None if layer.in_features % ROTATION_GROUP else input_format
        return replace(decision, wants_copy=wants_copy, why_16_bit=PATCHED_MID_RUN if wanted else None)
    lora_in_16_bits = patch_is_rounded and format.streams_patch_in_16_bits(policy.mode)
    return replace(decision, input_format=input_format, lora_in_16_bits=lora_in_16_bits)


def _why_own_forward(policy: Policy, layer: Layer, format: WeightFormat, dynamic: bool) -> Refusal | None:
    if not is_unmodified(layer, ("",)):  # the format has vouched for its class
        return FORWARD_REPLACED
    if policy.stock_arithmetic and not format.stock_is_dense:
        return AS_STOCK
    return format.type_refusal(layer, policy.dtype, dynamic)
