import pytest

from qwen_fast.api_workflows.client import Result
from qwen_fast.tools import cli
from qwen_fast.tools.soak import command as soak
from qwen_fast.tools.soak.plan import LORAS, MODES, UPSETS, plan_laps, plan_upsets


def test_a_small_soak_passes(model_file, capsys):
    assert cli.main(f"soak --prompts 7 --blocks 1 --size 16 --encoder 1 --file {model_file}".split()) == 0
    printed = capsys.readouterr().out
    for expected in ("prompts: 7", "compared with stock: 3", "cancel: ", "out of memory: 2", "unload: 1", "PASSED"):
        assert expected in printed


@pytest.mark.parametrize("prompts", [1, 7, 200])
def test_the_plan_has_as_many_prompts_as_asked(prompts):
    assert sum(map(len, plan_laps(prompts, 512, 0))) == prompts


def test_the_default_plan_varies_everything():
    jobs, _ = plan_laps(200, 512, 0)
    assert {(job.mode, job.lora) for job in jobs} >= {("exact", None), ("exact", LORAS[2])}
    assert len({job.lora for job in jobs if job.mode == "8bit"}) > 2 * len(LORAS)
    assert {job.weight_dtype for job in jobs if job.mode == "fast"} == {"default", "fp8_e4m3fn"}
    assert {job.mode for job in jobs} == set(MODES)
    assert {(job.batch, job.cfg) for job in jobs} == {(batch, cfg) for batch in (1, 2, 3) for cfg in (1.0, 4.0)}
    assert len({(job.width, job.height, job.tokens) for job in jobs}) == len(jobs)
    assert {kind for index, kind in plan_upsets(len(jobs)).items() if jobs[index].mode != "off"} == set(UPSETS)


def test_growing_or_leftover_vram_is_a_fault():
    gb = 1000 * soak.MB
    assert soak.memory_faults([3 * gb, 3 * gb + 50 * soak.MB], gb + 50 * soak.MB, gb) == []
    growing, leftover = soak.memory_faults([3 * gb, 4 * gb], 2 * gb, gb)
    assert "level off" in growing
    assert "/free" in leftover


class DriftingClient:
    """A server on which no two prompts give the same latent."""

    def __init__(self, used=0, allocated=0, reserved=0):
        self.prompts = 0
        self.vram = {"bytes": [used], "allocated": [allocated], "reserved": [reserved]}

    def run(self, workflow):
        self.prompts += 1
        status = {"blocks": {"pack": 3, "stock": 0}, "graphs": {"captures": 0, "replays": 3}}
        latent = {"sha256": str(self.prompts), "finite": True}
        outputs = {"sink": {"latent": [latent]}, "sampler": {"qwen_fast": [status]}, "vram": self.vram}
        return Result({"outputs": outputs}, [])

    def free(self, cache=True):
        self.prompts += 1


def test_a_result_that_differs_from_stock_is_a_fault(monkeypatch):
    monkeypatch.setattr(soak, "plan_upsets", lambda count: {})
    run = soak.Soak(DriftingClient(), "model.safetensors")
    run.run(*plan_laps(1, 64, 0))
    (fault,) = run.faults
    assert "differs from stock" in fault


def test_the_soak_says_how_much_of_the_leftover_is_pytorchs(monkeypatch, capsys):
    monkeypatch.setattr(soak, "plan_upsets", lambda count: {})
    client = DriftingClient(700 * soak.MB, 34 * soak.MB, 67 * soak.MB)
    soak.Soak(client, "model.safetensors").run(*plan_laps(1, 64, 0))
    assert capsys.readouterr().out.count("PyTorch has 34 MB allocated and 67 reserved") == 2
