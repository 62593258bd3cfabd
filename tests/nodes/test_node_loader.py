"""Qwen Fast Loader, from a name in the models folder to a MODEL."""

import folder_paths
import pytest
import torch
from sparse_checkpoints import qwen_weights, write_folder

from qwen_fast.nodes.kernel_status import QwenKernelStatus
from qwen_fast.nodes.loader import QwenFastLoader


@pytest.fixture(autouse=True)
def models_folder(tmp_path, monkeypatch):
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "diffusion_models", ([str(tmp_path)], {".safetensors"}))


def test_a_shard_in_a_subfolder_loads_in_mode_fast(tmp_path):
    shard = write_folder(tmp_path / "Qwen-Image" / "transformer", qwen_weights())[1]
    model = QwenFastLoader.execute(str(shard.relative_to(tmp_path)), "fp8_e4m3fn")[0]
    assert model.model.get_dtype() == torch.float8_e4m3fn
    assert model.cached_patcher_init[1][0] == str(shard)
    assert QwenKernelStatus.execute(model).ui["qwen_fast"][0]["mode"] == "fast"


def test_an_unknown_name_is_reported():
    with pytest.raises(FileNotFoundError, match=r"absent\.safetensors"):
        QwenFastLoader.execute("absent.safetensors", "default")


def test_an_error_has_a_plain_class_and_leads_with_the_cause_and_the_short_name(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "q.safetensors").touch()
    with pytest.raises(ValueError, match=r"^the file is empty\. Download it again\.\nFile: q\.safetensors\n") as caught:
        QwenFastLoader.execute("sub/q.safetensors", "default")
    assert caught.type is ValueError
    assert str(caught.value).endswith(str(tmp_path / "sub"))


def test_a_config_that_is_added_later_loads_the_model_anew(tmp_path):
    inputs = {"unet_name": write_folder(tmp_path, qwen_weights())[0].name, "weight_dtype": "default"}
    without = QwenFastLoader.fingerprint_inputs(**inputs)
    assert without == QwenFastLoader.fingerprint_inputs(**inputs | {"unet_name": None})  # as for a linked name
    (tmp_path / "config.json").write_text('{"zero_cond_t": true}')
    assert without != QwenFastLoader.fingerprint_inputs(**inputs) == QwenFastLoader.fingerprint_inputs(**inputs)
