import argparse

import pytest
from PIL import Image

from qwen_fast.tools import cli, demo


@pytest.fixture
def models(tmp_path):
    """A models folder as users have it, of files that hold nothing."""
    for name in (
        "diffusion_models/qwen_image_2.1_int8_convrot.safetensors",
        "diffusion_models/qwen_image_edit_2511_bf16.safetensors",
        "diffusion_models/qwen_image_fp8_e4m3fn.safetensors",
        "text_encoders/qwen_2.5_vl_7b_fp8_scaled.safetensors",
        "vae/qwen_image_vae.safetensors",
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("no weights in here")
    return tmp_path


def test_the_demo_saves_a_picture_and_says_it_is_noise(tmp_path, capsys):
    picture = tmp_path / "new folder" / "demo.png"
    assert cli.main(["demo", "--size", "64", "--steps", "2", "--output", str(picture)]) == 0
    with Image.open(picture) as image:
        assert (image.format, image.size) == ("PNG", (64, 64))
        assert len(image.getcolors(64 * 64)) > 100
    printed = capsys.readouterr().out
    assert "noise" in printed
    assert "fast" in printed


def test_the_text_to_image_model_is_chosen(models):
    assert demo.find_real_files(models)["diffusion_models"].name == "qwen_image_fp8_e4m3fn.safetensors"


def test_the_server_accepts_the_workflow_for_real_weights(server, client, models):
    names = {folder: server.add_model(folder, file) for folder, file in demo.find_real_files(models).items()}
    flow = demo.build_workflow(names, argparse.Namespace(mode="fast", prompt="a fox", size=None, steps=None, seed=0))
    reply = client.post("/prompt", {"prompt": flow})
    assert reply["node_errors"] == {}


def test_a_missing_file_is_named(models, capsys):
    (models / "vae" / "qwen_image_vae.safetensors").unlink()
    assert cli.main(["demo", "--models", str(models)]) == 1
    assert "qwen_image_vae" in capsys.readouterr().err


def test_a_prompt_needs_real_weights(capsys):
    assert cli.main(["demo", "--prompt", "a fox"]) == 1
    assert "--models" in capsys.readouterr().err


def test_a_wrong_comfyui_path_is_named(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("COMFYUI_PATH", str(tmp_path))
    assert cli.main(["demo"]) == 1
    assert "not a ComfyUI folder" in capsys.readouterr().err
