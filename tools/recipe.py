"""What a seeded model is made of: its size, its storage format and the shapes of its layers."""

from dataclasses import dataclass

FORMATS = ("bf16", "fp8", "fp8_scaled", "fp8_mixed", "int8_convrot")
KITCHEN_FORMATS = ("nvfp4", "mxfp8", "convrot_w4a4", "asym_w4a8_int8", "nvfp4_mixed")
GGUF_FORMATS = {"gguf_q4_k": "Q4_K", "gguf_q8_0": "Q8_0"}  # with the type of every block layer
PROFILES = ("plain", "real_range")

FULL_BLOCKS = 60
FULL_HEADS = 24
HEAD_WIDTH = 128
CONTEXT_DIM = 3584
PATCH_CHANNELS = 64
LORA_RANK = 64  # in the benchmarks

IMAGE_QKV = ("attn.to_q", "attn.to_k", "attn.to_v")
TEXT_QKV = ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj")
ATTENTION_OUT = ("attn.to_out.0", "attn.to_add_out")
MLP_IN = ("img_mlp.net.0.proj", "txt_mlp.net.0.proj")
MLP_OUT = ("img_mlp.net.2", "txt_mlp.net.2")
MODULATION = ("img_mod.1", "txt_mod.1")
ATTENTION = IMAGE_QKV + TEXT_QKV + ATTENTION_OUT
MLP = MLP_IN + MLP_OUT


@dataclass(frozen=True)
class Layer:
    """A linear layer. `kind` is its name within its block, or its whole name if `block` is None."""

    kind: str
    outputs: int
    inputs: int
    block: int | None = None

    @property
    def name(self) -> str:
        return self.kind if self.block is None else f"transformer_blocks.{self.block}.{self.kind}"


@dataclass(frozen=True)
class Recipe:
    blocks: int = FULL_BLOCKS
    heads: int = FULL_HEADS
    context_dim: int = CONTEXT_DIM
    format: str = "bf16"
    profile: str = "plain"
    default_ref_method: str | None = None
    layered: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        if self.format not in (known := FORMATS + KITCHEN_FORMATS):
            raise ValueError(f"There is no format {self.format!r}. Choose one of: {', '.join(known)}.")
        if self.profile not in PROFILES:
            raise ValueError(f"There is no profile {self.profile!r}. Choose one of: {', '.join(PROFILES)}.")
        if self.blocks < 1 or self.heads < 1:
            raise ValueError("A model needs at least one block and one head.")

    @property
    def width(self) -> int:
        return self.heads * HEAD_WIDTH

    def block_layers(self, block: int) -> list[Layer]:
        width = self.width
        return [
            *(Layer(kind, 6 * width, width, block) for kind in MODULATION),
            *(Layer(kind, width, width, block) for kind in ATTENTION),
            *(Layer(kind, 4 * width, width, block) for kind in MLP_IN),
            *(Layer(kind, width, 4 * width, block) for kind in MLP_OUT),
        ]

    def layers(self) -> list[Layer]:
        width = self.width
        return [
            Layer("time_text_embed.timestep_embedder.linear_1", width, 256),
            Layer("time_text_embed.timestep_embedder.linear_2", width, width),
            Layer("img_in", width, PATCH_CHANNELS),
            Layer("txt_in", width, self.context_dim),
            *(layer for block in range(self.blocks) for layer in self.block_layers(block)),
            Layer("norm_out.linear", 2 * width, width),
            Layer("proj_out", PATCH_CHANNELS, width),
        ]
