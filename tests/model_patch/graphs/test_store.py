"""The graph store, against stand-ins for the recorder and the address range."""

import comfy.ops
import pytest
import stand_ins
import torch

from qwen_fast.kernels.dispatch import Dispatcher
from qwen_fast.kernels.operation import Eager
from qwen_fast.model_patch.graphs import store
from qwen_fast.model_patch.graphs.arena import Arena
from qwen_fast.model_patch.graphs.store import GraphStore, Outcome
from qwen_fast.model_patch.host.residency import Pinned, WeightSource
from qwen_fast.model_patch.report.counters import Report

pytest.importorskip("triton")
CPU = torch.device("cpu")
EAGER, CAPTURED, REPLAYED = Outcome(), Outcome(True, True), Outcome(True)


class Stage:
    """Adds one to a buffer of the arena."""

    def __init__(self):
        self.report, self.graphs, self.pages = Report(), GraphStore(CPU), stand_ins.AddressRange()
        self.ops, self.arena = Dispatcher(self.report, {}), Arena(CPU, self.graphs.drop)
        self.layer = comfy.ops.manual_cast.Linear(1, 1)
        self.pages.hold(self.layer, loaded=True)
        self.total = self.arena.take("total", (1,), torch.float32).zero_()
        self.python_calls, self.allocates, self.room, self.fault = 0, False, True, None

    def has_room_to_allocate(self):
        return self.room

    def run(self, times=1, key="stage"):
        return [self.once(key, self._work) for _ in range(times)]

    def once(self, key, work):
        with Pinned([WeightSource(self.layer)], CPU) as pinned:
            return self.graphs.run(key, pinned, work, self)

    def _work(self):
        self.python_calls += 1
        if fault := self.fault:
            self.fault = None
            raise fault
        self.ops.call(Eager(self.total.add_, self.allocates), 1)
        self.report.count("adding")


@pytest.fixture
def stage(monkeypatch):
    monkeypatch.setattr(store, "Recorder", stand_ins.Recorder)
    return Stage()


def test_a_stage_runs_once_is_captured_and_then_replays_with_its_counts(stage):
    assert stage.run(4) == [EAGER, CAPTURED, REPLAYED, REPLAYED]
    assert (stage.total.item(), stage.python_calls, stage.report.tally["adding", None]) == (4, 2, 4)
    assert stage.run(key="another") == [EAGER]
    assert stage.pages.pins == 0


def test_weights_are_pinned_while_a_graph_replays(stage, monkeypatch):
    pins = []
    monkeypatch.setattr(stand_ins.Recording, "replay", lambda self: pins.append(stage.pages.pins))
    stage.run(3)
    assert pins == [1, 1]


def test_a_capture_never_reaches_the_address_range(stage):
    pins = []

    def fetch():
        pages, address, size = stage.layer._v
        assert pages.fault(address, size) == stage.layer._v_signature
        pins.append(stage.pages.pins)
        pages.unpin(address, size)

    assert [stage.once("key", fetch) for _ in range(2)] == [EAGER, CAPTURED]
    assert pins == [2, 1]  # the eager call's own pin and the caller's, and then the caller's alone


def test_after_an_eviction_the_graph_waits_for_its_weights(stage):
    stage.run(2)
    stage.pages.evict()
    assert stage.run() == [EAGER]
    stage.pages.load(stage.layer)
    assert stage.run() == [REPLAYED]


def test_a_weight_at_a_new_address_gets_a_new_graph(stage):
    stage.run(2)
    stage.pages.hold(stage.layer, loaded=True)
    assert stage.run(2) == [CAPTURED, REPLAYED]


def test_streamed_weights_are_never_captured(stage):
    stage.pages.limit = 0
    assert stage.run(3) == [Outcome(refusal=store.STREAMED)] * 3
    stage.pages.limit = 1
    assert stage.run(2) == [EAGER, CAPTURED]


def test_a_buffer_that_grows_drops_every_graph(stage):
    stage.run(2)
    stage.arena.take("total", (2**22,), torch.float32)
    assert len(stage.graphs) == 0


@pytest.mark.parametrize("allocates", [True, False])
def test_only_a_stage_that_allocates_needs_free_vram(stage, allocates):
    stage.allocates, stage.room = allocates, False
    assert stage.run(2)[1] == (Outcome(refusal=store.LOW_VRAM) if allocates else CAPTURED)


def test_a_failed_capture_runs_the_stage_and_says_why(stage):
    stage.run()
    stage.fault = ValueError("a fault")
    (outcome,) = stage.run()
    assert "a fault" in outcome.refusal.reason
    assert (stage.total.item(), stage.report.tally["adding", None]) == (2, 2)


def test_the_store_is_bounded(stage, monkeypatch):
    monkeypatch.setattr(store, "MAX_GRAPHS", 2)
    assert [stage.run(2, key)[1] for key in "abc"] == [CAPTURED, CAPTURED, Outcome(refusal=store.TOO_MANY_GRAPHS)]


def test_between_runs_the_least_recently_used_graphs_leave(stage, monkeypatch):
    monkeypatch.setattr(store, "MAX_KEPT_GRAPHS", 2)
    for key in "abac":
        stage.run(2, key)
    stage.graphs.finish()
    assert [stage.run(key=key) for key in "acb"] == [[REPLAYED], [REPLAYED], [EAGER]]


def test_the_next_run_tries_again_after_a_failed_capture(stage):
    stage.run()
    stage.fault = torch.OutOfMemoryError()
    assert stage.run(2)[1].refusal
    stage.graphs.finish()
    assert stage.run(2) == [EAGER, CAPTURED]


def test_graphs_go_with_the_workspace_that_they_point_at(stage, monkeypatch):
    stage.run(2)
    stage.graphs.drop_if_stale()
    assert stage.run() == [REPLAYED]
    monkeypatch.setattr(stand_ins.Recorder, "has_its_workspace", lambda self: False)
    stage.graphs.drop_if_stale()
    assert stage.run() == [CAPTURED]


def test_a_capture_that_needs_a_new_buffer_fails_before_it_allocates(stage):
    names = iter(["warmed up", "new", "new"])

    def work():
        stage.arena.take(next(names), (4,), torch.float32)

    outcomes = [stage.once("key", work) for _ in range(2)]
    assert "'new' was not ready" in outcomes[1].refusal.reason
