import itertools
import json

import pytest
import torch

from qwen_fast.tools import cli
from qwen_fast.tools.bench import JOBS, Bench, Job, Row, card
from qwen_fast.tools.bench.plan import NEGATIVE_TOKENS, new_lengths
from qwen_fast.tools.bench.report import Report
from qwen_fast.tools.host import GIB, ToolError
from qwen_fast.tools.server.profiling import covered


@pytest.fixture(autouse=True)
def short_job(monkeypatch, on_gpu):
    monkeypatch.setitem(JOBS, "lightning", Job(size=1024, steps=4 if on_gpu else 1, cfg=1.0, tokens=24))


def test_a_small_run_reports_every_column(model_file, tmp_path, on_gpu, capsys):
    arguments = f"bench --blocks 1 --size 32 --repeats 1 --jobs lightning --profile fast --file {model_file}".split()
    columns = "exact,fast-ksampler,fast,stock,floor"
    assert cli.main([*arguments, "--columns", columns, "--json", str(tmp_path / "bench.json")]) == 0
    report = json.loads((tmp_path / "bench.json").read_text())
    rows = {row["column"]: row for row in report["rows"]}

    assert list(rows) == ["floor", "stock", "exact", "fast-ksampler", "fast"]
    assert rows["exact"]["identical"]
    assert rows["fast"]["relative_error"] < 0.03
    assert rows["fast"]["speed_up"] == rows["stock"]["seconds"] / rows["fast"]["seconds"]
    assert rows["fast"]["speed_up_in_all"] == sum(rows["stock"]["times"]) / sum(rows["fast"]["times"])
    assert rows["fast-ksampler"]["status"]["blocks"]["pack"] > 0
    assert (rows["fast"]["peak_vram_gib"] is not None) == on_gpu
    assert bool(rows["fast"]["fallbacks"]) != on_gpu
    assert [row["tokens"] for row in report["rows"][1:]] == [[25], [23], [26], [22]]
    assert not any(row["warnings"] for row in report["rows"][1:])

    (profile,) = report["profiles"]
    assert profile["kernels"]["busy_ms"] > 0
    assert profile["kernels"]["top"]
    assert any(".py:" in entry["name"] for entry in profile["python"]["cumulative"])
    assert "speed-up" in capsys.readouterr().out


def test_a_run_goes_on_after_a_failed_row_and_a_dead_server(tmp_path):
    row = Row("lightning", "stock", "fp8", lora=True)
    with Bench(blocks=1, size=16, repeats=1, scratch=tmp_path) as bench:
        assert "neither a file nor" in bench.measure(Row("lightning", "stock", "fp4"))["failed"]
        assert "cap" in bench.measure(Row("lightning", "stock", "fp8", cap=10_000))["failed"]
        bench.server.process.kill()
        assert "ServerError" in bench.measure(row)["failed"]
        assert bench.measure(row)["seconds"] > 0
    assert bench.report.failed
    assert not list(tmp_path.iterdir())


def test_a_cap_leaves_the_server_that_much(monkeypatch):
    """On a simulated 80 GiB card: filling a real one would starve whatever else uses it."""
    used = {"idle server": card.CONTEXT_BYTES, "desktop": GIB}
    monkeypatch.setattr(card, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (80 * GIB - sum(used.values()), 80 * GIB))

    def allocate(size, dtype, device):
        used["ballast"] = size
        return torch.zeros(1, dtype=dtype).expand(size)

    monkeypatch.setattr(torch, "empty", allocate)
    simulated = card.Card()
    simulated.cap(24)
    assert torch.cuda.mem_get_info()[0] + used["idle server"] == 24 * GIB
    with simulated.watch() as readings:
        used["model"] = 20 * GIB
    assert max(readings) == 20
    with pytest.raises(ToolError, match=r"79\.0 GiB"):
        simulated.cap(96)


def test_text_lengths_never_repeat():
    lengths = list(itertools.islice(new_lengths(64), 500))
    assert len({64, NEGATIVE_TOKENS, *lengths}) == 502
    assert sum(lengths[:90]) == 64 * 90


def test_rows_are_compared_with_stock_on_the_same_weights():
    report = Report(None)
    for file, column, seconds in (("bf16", "stock", 2.0), ("fp8", "stock", 3.0), ("bf16", "fast", 1.0)):
        report.add_row({"job": "edit", "file": file, "lora": False, "cap": None, "column": column, "seconds": seconds})
    assert [row["speed_up"] for row in report.rows] == [1, 1, 2]


def test_overlapping_kernels_count_once():
    assert covered([(10, 20), (0, 5), (12, 15), (18, 30)]) == 25


@pytest.mark.parametrize("arguments", [["--jobs", "poster"], ["--size", "100"], ["--vram", "24,0"], ["--repeats", "x"]])
def test_bad_options_are_refused(arguments, capsys):
    with pytest.raises(SystemExit):
        cli.main(["bench", *arguments])
    assert arguments[0] in capsys.readouterr().err
