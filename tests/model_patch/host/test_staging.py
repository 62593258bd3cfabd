"""The order in which dynamic VRAM would give out addresses. A CPU has none, but it has the list that decides it."""

from comfy.model_patcher import ModelPatcher
from sampling import model

from qwen_fast.model_patch.host.staging import staging_in_order
from qwen_fast.model_patch.linear.formats.protocol import Role
from qwen_fast.model_patch.qwen_image import QwenImage


def test_blocks_come_last_and_in_order_at_the_first_load_only(monkeypatch):
    patcher, listed = model(disable_dynamic=True), []
    network = patcher.model.diffusion_model
    layers = [network.get_submodule(name) for name, role in QwenImage.roles(network) if role is not Role.MODULATION]

    def load(self, device_to):
        listed.append([entry[-2] for entry in sorted(self._load_list(for_dynamic=True, default_device=device_to))])

    monkeypatch.setattr(ModelPatcher, "load", load)
    for _ in range(2):
        with staging_in_order(patcher, layers):
            patcher.load(patcher.load_device)
    ours, stock = listed
    assert ours == [module for module in stock if module not in layers] + layers != stock
