"""Against `transformers` in fp32, precision fast errs at most 1.1 times as much as `transformers` does in bf16."""

import inspect
import json
from pathlib import Path

import comfy.utils
import pytest
import torch
import transformers
from comfy.text_encoders import llama, qwen_vl
from encoders import NARROW, NARROW3, PROMPT, WIDE, WIDE3, clip, clip3, encode, network, ours, picture, weights
from huggingface_hub import hf_hub_download
from kernel_cases import DEVICE, ON_GPU, error

from qwen_fast.model_patch.host.layers import is_quantized
from qwen_fast.tools.seeded.qwen3_vl import vision_config
from qwen_fast.tools.seeded.text_encoder import load_text_encoder, widened

pytestmark = pytest.mark.usefixtures("fast_path")
BOUND = 1.1
IMAGE_TOKEN = 151655
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def in_both_types(model, **inputs):
    """Only the parameters are cast, as when a model is loaded in bf16. The rotary frequencies stay in fp32."""
    for dtype in (torch.float32, torch.bfloat16):
        for parameter in model.parameters():
            parameter.data = parameter.data.to(dtype)
        yield model(**{name: value.to(DEVICE) for name, value in inputs.items()}).last_hidden_state.float().cpu()


def assert_within_bound(stock_values, fast_values, fp32, bf16):
    fp32, bf16 = (values[:, -stock_values.shape[1] :] for values in (fp32, bf16))
    assert error(stock_values, fp32) < error(bf16, fp32) / 3  # both are the same model
    print("RATIO", error(fast_values, fp32), error(bf16, fp32))
    assert error(fast_values, fp32) <= BOUND * error(bf16, fp32)


def authors_model(size, values):
    rope = {"rope_type": "default", "mrope_section": [16, 24, 24]}
    text = size.config | {"vocab_size": 8, "rms_norm_eps": 1e-6, "rope_theta": 1e6, "rope_scaling": rope}
    vision = {"depth": size.vision_blocks, "num_heads": size.vision_heads, "intermediate_size": size.vision_hidden}
    vision |= {"hidden_size": 80 * size.vision_heads, "out_hidden_size": text["hidden_size"]}
    vision |= {"fullatt_block_indexes": [size.vision_blocks - 1]}
    with DEVICE:
        model = transformers.Qwen2_5_VLModel(transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision))
    model.set_input_embeddings(torch.nn.Embedding.from_pretrained(values["model.embed_tokens.weight"].to(DEVICE)))
    model.load_state_dict({name.replace("model.", "language_model.", 1): value for name, value in values.items()})
    return model.eval()


@pytest.mark.parametrize(("fp8", "pictures"), [(False, 0), (True, 2)])
def test_seeded_qwen(fp8, pictures):
    size, pictures = WIDE if ON_GPU and fp8 else NARROW, [picture(0), picture(1, 168, 140)][:pictures]
    stock = clip(size, fp8)
    text = "<|vision_start|><|image_pad|><|vision_end|>" * max(len(pictures) - 1, 0) + PROMPT
    patches, tokens = [qwen_vl.process_qwen2vl_images(one) for one in pictures], []
    counts = (len(pixels) // 4 for pixels, _ in patches)
    for token, _ in stock.tokenize(text, images=pictures)["qwen25_7b"][0]:
        tokens += [IMAGE_TOKEN] * next(counts) if isinstance(token, dict) else [token]
    model, inputs = (
        authors_model(size, widened(weights(size, fp8), torch.float32)),
        {"input_ids": torch.tensor([tokens])},
    )
    if pictures:
        inputs["pixel_values"], inputs["image_grid_thw"] = map(torch.cat, zip(*patches, strict=True))
        if "mm_token_type_ids" in inspect.signature(model.forward).parameters:
            inputs["mm_token_type_ids"] = (inputs["input_ids"] == IMAGE_TOKEN).int()

    values, report = encode(ours(stock), PROMPT, pictures)
    assert (report["blocks"], report["reason"]) == (2 + 2 * len(pictures), None)
    assert_within_bound(encode(stock, PROMPT, pictures)[0], values, *in_both_types(model, **inputs))


def authors_qwen3(size, values):
    rope = {"rope_type": "default", "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    text = size.config | {"vocab_size": 8, "rms_norm_eps": 1e-6, "rope_theta": 5e6, "rope_scaling": rope}
    vision = vision_config(size) | {"out_hidden_size": text["hidden_size"]}
    with DEVICE:
        model = transformers.Qwen3VLModel(transformers.Qwen3VLConfig(text_config=text, vision_config=vision))
    model.set_input_embeddings(torch.nn.Embedding.from_pretrained(values["model.embed_tokens.weight"].to(DEVICE)))
    model.load_state_dict({name.replace("model.", "language_model.", 1): value for name, value in values.items()})
    model.language_model.norm = torch.nn.Identity()  # ComfyUI takes the last block's own output
    return model.eval()


@pytest.mark.parametrize(
    ("format", "pictures"), [("int8_convrot", 0), ("int8_convrot", 2), ("fp8_scaled", 1), ("bf16", 1)]
)
def test_seeded_qwen3(format, pictures):
    size, side = (WIDE3, 768) if ON_GPU and pictures == 2 else (NARROW3, 64)
    stock, pictures = clip3(size, format), [picture(0, side, side), picture(1, 128, 96)][:pictures]
    patches = [
        qwen_vl.process_qwen2vl_images(one, patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3)
        for one in pictures
    ]
    tokens, counts = [], (len(pixels) // 4 for pixels, _ in patches)
    for token, _ in stock.tokenize(PROMPT, images=pictures)["qwen3vl_8b"][0]:
        tokens += [IMAGE_TOKEN] * next(counts) if isinstance(token, dict) else [token]
    plain = {name: values.float() for name, values in network(stock).named_parameters() if "lm_head" not in name}
    plain = {name: values.dequantize() if is_quantized(values) else values for name, values in plain.items()}
    model, inputs = authors_qwen3(size, plain), {"input_ids": torch.tensor([tokens])}
    if pictures:
        inputs["pixel_values"], inputs["image_grid_thw"] = map(torch.cat, zip(*patches, strict=True))
        if "mm_token_type_ids" in inspect.signature(model.forward).parameters:
            inputs["mm_token_type_ids"] = (inputs["input_ids"] == IMAGE_TOKEN).int()

    fast = ours(stock)
    encode(fast, "Another prompt leaves the prefix.", pictures)
    values, report = encode(fast, PROMPT, pictures)
    assert (report["blocks"], report["reason"], bool(report["shared_tokens"])) == (size.layers, None, bool(pictures))
    assert_within_bound(encode(stock, PROMPT, pictures)[0], values, *in_both_types(model, **inputs))


def test_a_small_real_decoder(monkeypatch):
    """Trained weights have the outliers that seeded ones lack. It takes the place of the decoder's weights."""
    try:
        files = [hf_hub_download(SMALL_MODEL, name) for name in ("config.json", "tokenizer.json", "model.safetensors")]
    except Exception as failure:
        pytest.skip(f"{SMALL_MODEL} cannot be downloaded ({type(failure).__name__})")
    config, folder = json.loads(Path(files[0]).read_text()), Path(files[0]).parent
    size = NARROW._replace(layers=config["num_hidden_layers"], hidden=config["intermediate_size"])
    size = size._replace(heads=config["num_attention_heads"], key_heads=config["num_key_value_heads"], head_width=64)
    for name, value in {"head_dim": size.head_width, "qkv_bias": False}.items():
        monkeypatch.setattr(llama.Qwen25_7BVLI_Config, name, value)
    settings = {name: config[name] for name in ("vocab_size", "rms_norm_eps", "rope_theta")}
    vision = {name: values for name, values in weights(fp8=False).items() if name.startswith("visual.blocks")}
    stock = load_text_encoder(comfy.utils.load_torch_file(files[2]) | vision, size, **settings)

    tokens = transformers.PreTrainedTokenizerFast(tokenizer_file=files[1]).encode(f"<|im_start|>user\n{PROMPT}")
    pairs = {"qwen25_7b": [[(token, 1.0) for token in tokens]]}

    def whole(source):
        """Without its own template, ComfyUI's encoder would cut all tokens but the last."""
        source.cond_stage_model.set_clip_options({"execution_device": source.load_model().load_device})
        return source.cond_stage_model.encode_token_weights(pairs, template_end=0)

    expected, found = whole(stock), whole(ours(stock))
    [report] = found[2].values()
    assert (report["blocks"], report["reason"]) == (size.layers, None)
    model = transformers.LlamaModel.from_pretrained(folder).to(DEVICE)
    assert_within_bound(expected[0], found[0], *in_both_types(model, input_ids=torch.tensor([tokens])))
