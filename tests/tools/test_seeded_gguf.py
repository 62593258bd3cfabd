"""The seeded GGUF files, as the `gguf` package and the loader read them."""

import pytest
import torch
from gguf_models import MIXED, gguf_model
from kernel_cases import DEVICE, error
from sampling import model, sample

from qwen_fast.kernels.gguf_types import PACKINGS
from qwen_fast.tools.recipe import Recipe
from qwen_fast.tools.seeded import seeded_state_dict
from qwen_fast.tools.seeded.gguf_encoding import encode
from qwen_fast.tools.seeded.gguf_files import write_gguf_file

gguf = pytest.importorskip("gguf")
ERROR_BY_BITS = {0: 0.002, 2: 0.4, 3: 0.25, 4: 0.11, 5: 0.05, 6: 0.025, 8: 0.006}  # of rounding a Gaussian row


@pytest.mark.parametrize("packing", PACKINGS.values(), ids=PACKINGS)
def test_the_package_decodes_what_we_encode(packing):
    matrix = torch.randn(64, 512, generator=torch.Generator().manual_seed(0)) / 50
    matrix[0] = 0
    stored = encode(matrix.to(DEVICE), packing).cpu().numpy()
    values = torch.tensor(gguf.dequantize(stored, gguf.GGMLQuantizationType[packing.name]))
    assert error(values, matrix) < ERROR_BY_BITS[sum(plane.bits for plane in packing.planes)]
    assert not values[0].any()


def test_a_file_holds_every_tensor_of_the_model_in_the_types_asked_for(tmp_path):
    recipe = Recipe(1, 2, 64, default_ref_method="index_timestep_zero")
    path = write_gguf_file(tmp_path / "seeded.gguf", recipe, MIXED)
    tensors = gguf.GGUFReader(path).tensors
    shapes = {name: list(tensor.shape) for name, tensor in seeded_state_dict(recipe).items()}
    assert {tensor.name: tensor.shape[::-1].tolist() for tensor in tensors} == shapes
    assert {tensor.tensor_type.name for tensor in tensors} == set(PACKINGS)


def test_a_q8_0_file_samples_as_the_model_it_was_made_from(on_gpu):
    if on_gpu:
        pytest.skip("a card draws other weights for a file than the CPU does for a model in memory")
    packed, plain = gguf_model(1, ["Q8_0"], torch.float32), model(1, dtype=torch.float32)
    assert 0 < error(sample(packed, cfg=1.0), sample(plain, cfg=1.0)) < 0.01


def test_a_server_has_the_loader_and_lists_the_file(server, tmp_path):
    name = server.add_model("diffusion_models", write_gguf_file(tmp_path / "listed.gguf", Recipe(1, 2, 64), ["Q4_K"]))
    inputs = server.client.get("/object_info/UnetLoaderGGUF")["UnetLoaderGGUF"]["input"]["required"]
    (server.base / "models" / "diffusion_models" / name).unlink()  # other tests share the server
    assert name in inputs["unet_name"][0]
