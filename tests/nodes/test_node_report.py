"""The status as text."""

import pytest

from qwen_fast.nodes.report import as_text

STATUS = {
    "schema": 1,
    "source": "this run",
    "mode": "fast",
    "model": "qwen_image",
    "device": "NVIDIA H100",
    "steps": 20,
    "seconds": 5.0,
    "ms_per_step": 250.0,
    "blocks": {"pack": 2400, "stock": 0},
    "graphs": {"captures": 120, "replays": 2280},
    "features": {
        "text_qkv": {"state": "active", "calls": 2400},
        "residual_gate": {"state": "fallback", "calls": 0, "reason": "Triton is missing", "fix": "Install Triton"},
        "cuda_graph": {"state": "off", "reason": "switched off"},
    },
    "labels": {"text_qkv": "Prompt", "residual_gate": "Adds", "cuda_graph": "Graphs"},
    "block_speedup": 1.5,
    "summary": "Partly sped up: Triton is missing.",
    "advice": "Install Triton",
    "notes": ["A hook ran stock."],
}


def test_a_run_shows_its_summary_counters_reasons_fixes_and_notes():
    assert as_text(STATUS).splitlines() == [
        "Qwen Fast: Partly sped up: Triton is missing. Install Triton",
        "Mode fast, qwen_image on NVIDIA H100",
        "Steps: 20 in 5.00 s, 250.0 ms each",
        "Speed of a block: 1.50 times stock's",
        "Block calls: 2400 Qwen Fast, 0 stock",
        "CUDA graphs: 120 captured, 2280 replayed",
        "",
        "Prompt [text_qkv]     active    2400 calls",
        "Adds [residual_gate]  fallback",
        "    reason: Triton is missing",
        "    fix: Install Triton",
        "Graphs [cuda_graph]   off",
        "    reason: switched off",
        "Note: A hook ran stock.",
    ]


@pytest.mark.parametrize("source", ["previous run", "forecast"])
def test_the_second_line_says_when_this_is_not_the_run_that_was_asked_for(source):
    assert source in as_text(STATUS | {"source": source}).splitlines()[1]


def test_without_a_run_there_are_no_counters():
    text = as_text({key: value for key, value in STATUS.items() if key != "steps"})
    assert "Triton is missing" in text
    assert not any(word in text for word in ("Block calls", "Steps", "captured"))


def test_a_run_without_steps_shows_no_time():
    assert "Steps" not in as_text(STATUS | {"steps": 0, "ms_per_step": None})
