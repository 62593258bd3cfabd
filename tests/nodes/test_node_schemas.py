"""The nodes' public contract: saved workflows and API clients depend on it."""

import asyncio

import nodes
import pytest

import qwen_fast


@pytest.fixture(scope="module")
def info():
    """What /object_info says of each node."""
    classes = asyncio.run(qwen_fast.comfy_entrypoint().get_node_list())
    return {node.GET_SCHEMA().node_id: node.GET_NODE_INFO_V1() for node in classes if not node.DEV_ONLY}


def comparable(inputs):
    """Inputs in order, without tooltips, and with V1's and V3's two spellings of a combo made one."""
    result = []
    for name, (kind, *rest) in inputs.items():
        options = {key: value for key, value in dict(*rest).items() if key not in ("tooltip", "multiselect")}
        result.append((name, options.pop("options", kind), options))
    return result


def stock_inputs(node):
    """Our samplers start at a cfg that suits Qwen-Image."""
    found = comparable(node.INPUT_TYPES()["required"])
    return [(name, kind, options | ({"default": 2.5} if name == "cfg" else {})) for name, kind, options in found]


@pytest.mark.parametrize(
    ("node", "shown", "outputs"),
    [
        ("QwenFastLoader", "Qwen Fast Loader", ["MODEL"]),
        ("QwenSpeedMode", "Qwen Speed Mode", ["MODEL"]),
        ("QwenFastSampler", "Qwen Fast Sampler", ["LATENT", "STRING"]),
        ("QwenKernelStatus", "Qwen Kernel Status", ["STRING"]),
        ("QwenSpeedCompare", "Qwen Speed Compare", ["IMAGE", "STRING"]),
        ("QwenFastTextEncoder", "Qwen Fast Text Encoder", ["CLIP"]),
        ("QwenFastVAE", "Qwen Fast VAE", ["VAE"]),
    ],
)
def test_names_and_outputs(info, node, shown, outputs):
    assert (info[node]["display_name"], info[node]["category"], info[node]["output"]) == (shown, "Qwen Fast", outputs)
    assert info[node]["output_node"] == (node in ("QwenKernelStatus", "QwenSpeedCompare"))
    assert info[node]["has_intermediate_output"] == (node == "QwenFastSampler")


def test_every_node_explains_itself(info):
    for node in info.values():
        assert node["description"]
        assert node["search_aliases"]
        assert all(node["output_tooltips"])
        inputs = node["input"]["required"] | node["input"].get("optional", {})
        assert all(options["tooltip"] for _, options in inputs.values())


@pytest.mark.parametrize(("ours", "stock"), [("QwenFastLoader", nodes.UNETLoader), ("QwenFastSampler", nodes.KSampler)])
def test_drop_in_nodes_have_the_stock_inputs(info, ours, stock):
    assert info[ours]["input"].keys() == stock.INPUT_TYPES().keys() == {"required"}
    assert comparable(info[ours]["input"]["required"]) == stock_inputs(stock)


def test_speed_mode_inputs(info):
    inputs = info["QwenSpeedMode"]["input"]
    assert comparable(inputs["required"]) == [
        ("model", "MODEL", {}),
        ("mode", ["off", "exact", "fast", "8bit"], {"default": "fast"}),
    ]
    assert comparable(inputs["optional"]) == [
        ("fuse_text_qkv", "BOOLEAN", {"default": True}),
        ("native_kernels", "BOOLEAN", {"default": True}),
        ("cuda_graphs", "BOOLEAN", {"default": True}),
        ("strict", "BOOLEAN", {"default": False}),
        ("attention_8bit", "BOOLEAN", {"default": False}),
    ]


def test_kernel_status_inputs(info):
    inputs = info["QwenKernelStatus"]["input"]
    assert inputs["required"] == {}
    assert comparable(inputs["optional"]) == [("model", "MODEL", {}), ("after", "LATENT,IMAGE", {})]


def test_speed_compare_inputs(info):
    inputs = info["QwenSpeedCompare"]["input"]
    assert comparable(inputs["required"]) == [*stock_inputs(nodes.KSampler), ("vae", "VAE", {})]
    assert comparable(inputs["optional"]) == [
        *((name, "BOOLEAN", {"default": True}) for name in ("try_exact", "try_fast", "try_8bit")),
        ("runs", "INT", {"default": 3, "min": 1, "max": 20}),
    ]


@pytest.mark.parametrize(("node", "kind"), [("QwenFastTextEncoder", "CLIP"), ("QwenFastVAE", "VAE")])
def test_text_encoder_and_vae_inputs(info, node, kind):
    inputs = info[node]["input"]
    assert comparable(inputs["required"]) == [(kind.lower(), kind, {})]
    assert comparable(inputs["optional"]) == [("precision", ["exact", "fast"], {"default": "fast"})]
