"""Full-width checkpoints as sparse files: a weight takes no disk space unless a test gives it values."""

import json

import torch

from qwen_fast.model_patch.loading.layout import WIDTH, expected_shapes

ATTENTION = "transformer_blocks.0.attn"
TEXT_QKV = [f"{ATTENTION}.add_{name}_proj" for name in "qkv"]
MERGED = f"{ATTENTION}.to_added_qkv"

DTYPE_NAMES = {
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int8: "I8",
    torch.uint8: "U8",
}


def hole(*shape, dtype=torch.bfloat16):
    """A tensor that is written as a hole, and read back as zeros but for the file's last byte."""
    return torch.empty(shape, dtype=dtype, device="meta")


def qwen_weights(blocks=1):
    return {name: hole(*shape) for name, shape in expected_shapes(blocks).items()}


def with_merged_text_qkv(weights, **parameters):
    """`weights` with block 0's text projections replaced by one layer that has these parameters."""
    kept = {name: tensor for name, tensor in weights.items() if name.rpartition(".")[0] not in TEXT_QKV}
    parameters = {"weight": hole(3 * WIDTH, WIDTH), "bias": hole(3 * WIDTH), **parameters}
    return kept | {f"{MERGED}.{name}": tensor for name, tensor in parameters.items()}


def quant_entry(**layer):
    return torch.tensor(list(json.dumps(layer).encode()), dtype=torch.uint8)


def raw_bytes(tensor):
    return tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes()


def write_file(path, weights, metadata=None):
    header = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name, tensor in sorted(weights.items(), key=lambda item: -item[1].element_size()):  # Keeps them aligned.
        start, end = end, end + tensor.numel() * tensor.element_size()
        header[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        stream.truncate(8 + len(text) + end)
        if end:  # The loader refuses a file that ends in zeros. In a hole, this is a tiny last value.
            stream.seek(8 + len(text) + end - 1)
            stream.write(b"\x01")
        for name, tensor in weights.items():
            if not tensor.is_meta and tensor.numel():
                stream.seek(8 + len(text) + header[name]["data_offsets"][0])
                stream.write(raw_bytes(tensor))
    return path


def write_folder(folder, weights, config=None, index=True):
    """Write a Diffusers folder, with each layer's entries spread over three shards, and return the shards."""
    shards = [folder / f"diffusion_pytorch_model-{i:05}-of-00003.safetensors" for i in (1, 2, 3)]
    weight_map = {name: shards[i % 3].name for i, name in enumerate(weights)}
    for shard in shards:
        write_file(shard, {name: weights[name] for name in weights if weight_map[name] == shard.name})
    if index:
        index_of(shards[0]).write_text(json.dumps({"weight_map": weight_map}))
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return shards


def index_of(shard):
    return shard.with_name("diffusion_pytorch_model.safetensors.index.json")
