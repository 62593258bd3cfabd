"""Differences as they reach the picture, through a seeded VAE. `-rP` shows the figures."""

import comfy.sd
import comfy.utils
import pytest
import torch
from sampling import CONTEXT, moded, sample, states, text

from qwen_fast.model_patch.compare.figures import pixel_error
from qwen_fast.tools.seeded import seeded_model, write_vae_file

FULL_WIDTH = 24  # heads


@pytest.mark.gpu
def test_fused_text_qkv_moves_pixels_no_more_than_bf16_does(tmp_path):
    vae = comfy.sd.VAE(comfy.utils.load_torch_file(str(write_vae_file(tmp_path / "vae.safetensors", width=16))))

    def picture(patcher):
        latent = sample(patcher, text(64), size=(512, 512), steps=4)
        return (255 * vae.decode(latent)[0]).round().byte().cpu()

    stock, fp32 = (seeded_model(2, FULL_WIDTH, context_dim=CONTEXT, dtype=d) for d in (torch.bfloat16, torch.float32))
    fused, separate = moded(stock), moded(stock, fuse_text_qkv=False)
    rounding = pixel_error(picture(stock), picture(fp32))
    with_fusion = picture(fused)
    assert states(fused)["text_qkv"] == "active"
    found = pixel_error(with_fusion, picture(separate))
    assert states(separate)["text_qkv"] == "off"
    print(f"fused against separate: {found}; stock bf16 against fp32: {rounding}")
    # Two roundings that share nothing are sqrt(2) times, or 3 dB, further from each other than from the truth.
    assert found["mae"] <= 2**0.5 * rounding["mae"]
    assert found["psnr"] is None or found["psnr"] >= rounding["psnr"] - 3
