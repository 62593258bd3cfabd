"""A change to any row or column of a weight shows, wherever the weight lives."""

from itertools import pairwise

import comfy.ops
import pytest
import torch
from kernel_cases import DEVICE

from qwen_fast.model_patch.host.file_ranges import FILE_RANGE
from qwen_fast.model_patch.runtime.fingerprint import fingerprint

ROWS, COLUMNS = 96, 20


def linear(dtype=torch.bfloat16, device="cpu"):
    layer, values = comfy.ops.manual_cast.Linear(1, 1), torch.Generator().manual_seed(0)
    for name, shape in (("weight", (ROWS, COLUMNS)), ("bias", (ROWS,))):
        part = (1 + torch.rand(shape, generator=values)).to(device, dtype)
        setattr(layer, name, torch.nn.Parameter(part, requires_grad=False))
    return layer


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_each_row_column_and_value_of_the_bias_counts(dtype):
    layer = linear(dtype, DEVICE)
    seen = [fingerprint([layer])]
    assert seen == [fingerprint([linear(dtype)])]
    for part in (*layer.weight, *layer.weight.T, *layer.bias):
        part.copy_(-part.float())
        seen.append(fingerprint([layer]))
    assert all(before != after for before, after in pairwise(seen))


def test_rows_that_change_places_count():
    layer = linear()
    before = fingerprint([layer])
    layer.weight[[10, 15]] = layer.weight[[15, 10]]  # the same columns of both are sampled
    assert fingerprint([layer]) != before


def test_a_file_that_is_mapped_read_only_is_known_by_its_address():
    layer = linear()
    setattr(layer.weight.untyped_storage(), FILE_RANGE, object())
    before = fingerprint([layer])
    mapped = layer.weight.zero_()
    assert fingerprint([layer]) == before
    layer.weight = torch.nn.Parameter(mapped.clone(), requires_grad=False)
    setattr(layer.weight.untyped_storage(), FILE_RANGE, object())
    assert fingerprint([layer]) != before
