"""`qwen-fast bench --vae`, on a small picture."""

import torch

from qwen_fast.tools.bench import vae


def test_a_case_has_times_and_errors_and_says_if_it_fell_back(on_gpu, monkeypatch):
    monkeypatch.setattr(vae, "REPEATS", 1)
    family, three = next(vae.families())
    with torch.inference_mode():
        record = vae.measure(vae.Case(family, "encode", 64), three)
    assert record["fell_back"] != on_gpu
    assert ("fell back" in vae.line(record)) != on_gpu
    for name in ("stock", "fast"):
        assert record[name]["ms"] > 0 < record[name]["error"] < 0.1
