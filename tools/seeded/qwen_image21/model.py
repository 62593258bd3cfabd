"""A stand-in for the Qwen-Image 2.1 network of newer ComfyUI versions, for hosts that lack it.

It has that network's names, arguments and hooks, and rounds where comfy-kitchen's CUDA kernels do, on every device.
It keeps no prefix cache: each call computes the whole sequence.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import comfy.model_management
import comfy.ops
import torch
from comfy.ldm.flux.layers import EmbedND, timestep_embedding
from comfy.ldm.modules import attention as host_attention
from comfy.patcher_extension import WrapperExecutor, WrappersMP, get_all_wrappers
from torch import Tensor, nn
from torch.nn import functional

from ...recipe import HEAD_WIDTH
from ...recipe21 import CHANNELS, MLP_RATIO, ROPE_AXES, ROPE_THETA, TIME_FEATURES
from . import sequence

EPS = 1e-6
FP16_MAX = torch.finfo(torch.float16).max
Options = dict[str, Any]  # transformer_options
Attend = Callable[..., Tensor]

optimized_attention: Attend = host_attention.optimized_attention
# These two add a boolean mask to the scores, which hides nothing. The first is the host's choice on a CPU.
if optimized_attention in (host_attention.attention_sub_quad, host_attention.attention_split):
    optimized_attention = host_attention.attention_pytorch


class Layers:
    """Makes the host's layers, all in one dtype and on one device."""

    def __init__(self, operations: Any, dtype: torch.dtype | None, device: torch.device | None) -> None:
        place: dict[str, Any] = {"dtype": dtype, "device": device}
        self.linear = partial(operations.Linear, bias=False, **place)
        self.layer_norm = partial(operations.LayerNorm, eps=EPS, elementwise_affine=False, **place)
        self.rms_norm = partial(operations.RMSNorm, eps=EPS, **place)
        self.empty = partial(torch.empty, **place)


Rows = tuple[Tensor, Tensor]  # the prefix's [1, 1, width], from t = 0, and the target's [B, 1, width]
Modulation = tuple[Rows, Rows, Rows, Rows, Tensor]  # scale and gate for attention, then for the MLP; a shift of zero


def over(rows: Rows, x: Tensor, prefix_len: int) -> list[tuple[Tensor, Tensor]]:
    """Views of the prefix and of the target in `x`, each with its own row."""
    return [(x[:, :prefix_len], rows[0]), (x[:, prefix_len:], rows[1])]


def hooks(options: Options, name: str) -> Sequence[Callable[..., dict[str, Tensor]]]:
    return options.get("patches", {}).get(name) or ()


def scaled_norm(x: Tensor, scale: Tensor, eps: float) -> Tensor:
    """LayerNorm times (1 + scale), rounded once."""
    return (functional.layer_norm(x.float(), x.shape[-1:], eps=eps) * (1 + scale.float())).to(x.dtype)


def rotate(x: Tensor, pe: Tensor) -> Tensor:
    """Multiplies each adjacent pair by its 2x2 matrix, in fp32."""
    even, odd = x[..., 0::2, None].float(), x[..., 1::2, None].float()
    return (pe[..., 0] * even + pe[..., 1] * odd).flatten(-2).to(x.dtype)


def attend(
    segments: Sequence[sequence.Segment], options: Options, q: Tensor, k: Tensor, v: Tensor, heads: int, **more: Any
) -> Tensor:
    """One call of the host's attention for each segment. Takes [B, N, heads, 128] and gives [B, N, width]."""
    q, k, v = q.flatten(2), k.flatten(2), v.flatten(2)
    out = torch.empty_like(q)
    for start, end, mask in segments:
        seen = k[:, :end], v[:, :end]
        out[:, start:end] = optimized_attention(
            q[:, start:end], *seen, heads, mask=mask, transformer_options=options, **more
        )
    return out


def block_causal_attention(segments: Sequence[sequence.Segment], transformer_options: Options) -> Attend:
    return partial(attend, segments, transformer_options)


class TextNorm(nn.Module):
    """RMSNorm in fp32, whose weight is stored less one."""

    def __init__(self, width: int, make: Layers) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(make.empty(width)), EPS

    def forward(self, x: Tensor) -> Tensor:
        stored = comfy.model_management.cast_to(self.weight, torch.float32, x.device)
        return functional.rms_norm(x.float(), stored.shape, stored + 1, self.eps).to(x.dtype)


class TimeEmbedding(nn.Module):
    def __init__(self, width: int, make: Layers) -> None:
        super().__init__()
        self.timestep_embedder = _chain(
            linear_1=make.linear(TIME_FEATURES, width), act=nn.SiLU(), linear_2=make.linear(width, width)
        )

    def forward(self, timestep: Tensor, dtype: torch.dtype) -> Any:
        waves = timestep_embedding(timestep.float(), TIME_FEATURES)
        return self.timestep_embedder(waves.to(dtype))


class Attention(nn.Module):
    def __init__(self, heads: int, make: Layers) -> None:
        super().__init__()
        self.heads, width = heads, heads * HEAD_WIDTH
        self.to_q, self.to_k, self.to_v = (make.linear(width, width) for _ in range(3))
        self.to_out = nn.ModuleList([make.linear(width, width)])
        self.norm_q, self.norm_k = make.rms_norm(HEAD_WIDTH), make.rms_norm(HEAD_WIDTH)

    def forward(
        self, x: Tensor, pe: Tensor, attn_fn: Attend, prefix_len: int, transformer_options: Options | None = None
    ) -> Any:
        options = transformer_options or {}
        q, k, v = (layer(x).unflatten(2, (self.heads, -1)) for layer in (self.to_q, self.to_k, self.to_v))
        state = {"q": self.norm_q(q), "k": self.norm_k(k), "v": v, "pe": pe}
        for hook in hooks(options, "attn1_patch"):  # it sees and returns heads before rows
            shown = {name: tensor.transpose(1, 2) for name, tensor in state.items()}
            extra = options | {"img_slice": [prefix_len, x.shape[1]]}
            shown |= hook(shown["q"], shown["k"], shown["v"], pe=shown["pe"], attn_mask=None, extra_options=extra)
            state = {name: shown[name].transpose(1, 2) for name in state}
        q, k = (rotate(state[name], state["pe"]) for name in "qk")
        return self.to_out[0](attn_fn(q, k, state["v"], self.heads))


class Mlp(nn.Module):
    def __init__(self, width: int, fused: bool, make: Layers) -> None:
        super().__init__()
        self.fused, hidden = fused, MLP_RATIO * width
        if fused:
            self.gate_up = make.linear(width, 2 * hidden)
        else:
            self.gate_layer, self.proj = make.linear(width, hidden), make.linear(width, hidden)
        self.out = make.linear(hidden, width)

    def forward(self, x: Tensor) -> Any:
        if not self.fused:
            gate, up = self.gate_layer(x), self.proj(x)
            return self.out(functional.silu(gate) * up)
        both = self.gate_up(x)
        return comfy.ops.linear_input_act(self.out, both, "swiglu")


class QwenImage21TransformerBlock(nn.Module):
    def __init__(self, heads: int, fused_mlp: bool, make: Layers) -> None:
        super().__init__()
        width = heads * HEAD_WIDTH
        self.img_norm1, self.attn = make.layer_norm(width), Attention(heads, make)
        self.img_norm2, self.img_mlp = make.layer_norm(width), Mlp(width, fused_mlp, make)

    def forward(
        self,
        x: Tensor,
        mod: Modulation,
        pe: Tensor,
        attn_fn: Attend,
        prefix_len: int,
        transformer_options: Options | None = None,
    ) -> Tensor:
        """Changes `x` in place, as the host's block does."""

        def add(branch: Callable[[Tensor], Tensor], norm: Any, scale: Rows, gate: Rows) -> None:
            normed = torch.cat([scaled_norm(part, row, norm.eps) for part, row in over(scale, x, prefix_len)], 1)
            updates = branch(normed).tensor_split([prefix_len], 1)
            for (part, row), update in zip(over(gate, x, prefix_len), updates, strict=True):
                part.addcmul_(update, row)

        def attention(normed: Tensor) -> Any:
            return self.attn(normed, pe, attn_fn, prefix_len, transformer_options)

        add(attention, self.img_norm1, *mod[:2])
        add(self.img_mlp, self.img_norm2, *mod[2:4])
        return x.clamp(-FP16_MAX, FP16_MAX) if x.dtype == torch.float16 else x


class FinalNorm(nn.Module):
    def __init__(self, width: int, make: Layers) -> None:
        super().__init__()
        self.linear, self.norm = make.linear(width, width), make.layer_norm(width)

    def forward(self, x: Tensor, temb: Tensor) -> Tensor:
        return scaled_norm(x, self.linear(functional.silu(temb))[:, None], self.norm.eps)


class QwenImage21Transformer2DModel(nn.Module):
    def __init__(
        self,
        *,
        num_layers: int,
        num_attention_heads: int,
        context_in_dim: int,
        fused_mlp: bool,
        operations: Any,
        image_model: str | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
    ) -> None:
        super().__init__()
        make, width = Layers(operations, dtype, device), num_attention_heads * HEAD_WIDTH
        self.dtype, self.inner_dim, self.out_channels = dtype, width, CHANNELS
        self.prefix_cache_enabled = False
        self.current_patcher: Any = None
        self.pe_embedder = EmbedND(HEAD_WIDTH, ROPE_THETA, list(ROPE_AXES))
        self.time_text_embed = TimeEmbedding(width, make)
        self.txt_in = _chain(
            text_norm=TextNorm(context_in_dim, make),
            in_layer=make.linear(context_in_dim, width),
            act=nn.GELU("tanh"),
            out_layer=make.linear(width, width),
        )
        self.img_in = make.linear(CHANNELS, width)
        self.modulation = nn.Sequential(nn.SiLU(), make.linear(width, 4 * width))
        self.transformer_blocks = nn.ModuleList(
            QwenImage21TransformerBlock(num_attention_heads, fused_mlp, make) for _ in range(num_layers)
        )
        self.norm_out, self.proj_out = FinalNorm(width, make), make.linear(width, CHANNELS)

    def reset_prefix_cache(self, enabled: bool) -> None:
        self.prefix_cache_enabled = enabled

    def build_sequence(
        self, x: Tensor, context: Tensor, ref_latents: list[Tensor], image_slots: list[int]
    ) -> tuple[Tensor, Tensor, list[sequence.Segment]]:
        """The rows [B, N, width], their fp32 rotations [1, N, 1, 64, 2, 2], and the segments."""
        pieces = sequence.interleave(self.txt_in(context), ref_latents, image_slots, x)
        rows = [self.img_in(sequence.as_rows(piece)) if sequence.is_image(piece) else piece for piece in pieces]
        rotations = self.pe_embedder(sequence.positions(pieces)[None])[0, 0]
        return torch.cat(rows, 1), rotations[None, :, None], sequence.segments(pieces)

    def forward(
        self,
        x: Tensor,
        timestep: Tensor,
        context: Tensor,
        ref_latents: list[Tensor] | None = None,
        image_slots: list[int] | None = None,
        transformer_options: Options | None = None,
        **kwargs: Any,
    ) -> Any:
        options = {} if transformer_options is None else transformer_options
        wrappers = get_all_wrappers(WrappersMP.DIFFUSION_MODEL, options)
        executor = WrapperExecutor.new_class_executor(self._forward, self, wrappers)
        return executor.execute(x, timestep, context, ref_latents, image_slots, options, **kwargs)

    def _forward(
        self,
        x: Tensor,
        timesteps: Tensor,
        context: Tensor,
        ref_latents: list[Tensor] | None = None,
        image_slots: list[int] | None = None,
        transformer_options: Options | None = None,
        **kwargs: Any,
    ) -> Tensor:
        options = {} if transformer_options is None else transformer_options
        hidden, pe, segments = self.build_sequence(x, context, ref_latents or [], image_slots or [])
        prefix_len = segments[-1][0]
        for hook in hooks(options, "post_input"):
            changed = hook({"img": hidden, "pe": pe, "transformer_options": options})
            hidden, pe = changed["img"], changed.get("pe", pe)

        temb = self.time_text_embed(functional.pad(rounded_timesteps(timesteps, x.dtype), (0, 1)), x.dtype)
        shared = {"vec": temb, "pe": pe, "mod": self._modulate(temb), "prefix_len": prefix_len}
        shared |= {"attn_fn": block_causal_attention(segments, options), "transformer_options": options}
        options.update(total_blocks=len(self.transformer_blocks), block_type="single")
        for index, block in enumerate(self.transformer_blocks):
            options["block_index"] = index
            original, given = partial(_call_block, block, shared), shared | {"img": hidden}
            replacement = options.get("patches_replace", {}).get("dit", {}).get(("single_block", index))
            hidden = (replacement(given, {"original_block": original}) if replacement else original(given))["img"]
            for hook in hooks(options, "single_block"):
                hidden = hook({"img": hidden, "x": x, "block_index": index, "transformer_options": options})["img"]
        return sequence.as_image(self.proj_out(self.norm_out(hidden[:, prefix_len:], temb[:-1])), x)

    def _modulate(self, temb: Tensor) -> Modulation:
        """The last row of `temb` is that of t = 0."""
        parts = self.modulation(temb)[:, None].split(self.inner_dim, 2)
        a, b, c, d = ((part[-1:], part[:-1]) for part in (parts[0], parts[1].tanh(), parts[2], parts[3].tanh()))
        return a, b, c, d, temb.new_zeros(1, 1, self.inner_dim)


def rounded_timesteps(timesteps: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounded on the scale of 1000, and again on the scale of 1."""
    return timesteps.mul(1000).to(dtype).div(1000)


def _call_block(block: nn.Module, shared: dict[str, Any], given: dict[str, Any]) -> dict[str, Tensor]:
    """A replacement may change `img`, `pe` and the options. What it does to the other arguments is ignored."""
    mod, attn_fn, prefix_len = shared["mod"], shared["attn_fn"], shared["prefix_len"]
    return {"img": block(given["img"], mod, given["pe"], attn_fn, prefix_len, given["transformer_options"])}


def _chain(**layers: nn.Module) -> nn.Sequential:
    chain = nn.Sequential()
    for name, layer in layers.items():
        chain.add_module(name, layer)
    return chain
