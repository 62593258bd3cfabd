import torch
from stand_ins import AddressRange

from qwen_fast.model_patch.host.interception import weights_hidden


def test_a_hidden_weight_leaves_dynamic_vram_one_layer_to_load():
    network, x = torch.nn.Sequential(layer := torch.nn.Linear(4, 4)), torch.ones(4)
    AddressRange().hold(layer)
    with weights_hidden(network, [layer]):
        assert network[0].weight.numel() == 0
        assert torch.equal(network(x), layer(x))
        assert [module for module in network.modules() if hasattr(module, "_v")] == [layer]
    assert network[0] is layer
