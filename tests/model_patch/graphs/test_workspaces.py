"""cuBLAS's workspaces, on PyTorch releases and with numbers of cards that this machine need not have."""

import gc
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakKeyDictionary, ref

import pytest
import stand_ins
import torch

from qwen_fast.kernels.dispatch import Dispatcher
from qwen_fast.kernels.formats import Weight, hadamard
from qwen_fast.model_patch.graphs import capture, store
from qwen_fast.model_patch.graphs.arena import Arena
from qwen_fast.model_patch.host.residency import Pinned
from qwen_fast.model_patch.linear.matmul import Matmuls, Product
from qwen_fast.model_patch.report.counters import Report
from qwen_fast.model_patch.runtime import state

CPU = torch.device("cpu")


class StageContext:
    def __init__(self, room):
        self.report, self.graphs, self.has_room_to_allocate = Report(), store.GraphStore(CPU), lambda: room
        self.ops, self.arena = Dispatcher(self.report, {}), Arena(CPU, self.graphs.drop)

    def multiply(self):
        product = Product(torch.ones(1, 2, 2), torch.empty(1, 2, 2), False, None, False)
        Matmuls(self.ops, self.report, self.arena, False).in_16_bits(product, Weight(torch.ones(2, 2)))


@pytest.mark.parametrize(
    ("version", "keeps_workspaces", "allocates"),
    [("2.14.1", False, False), ("2.15.0", False, True), ("2.16.0", True, False)],
)
def test_only_a_new_pytorch_that_kept_no_workspace_allocates_one(monkeypatch, version, keeps_workspaces, allocates):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    monkeypatch.setattr(capture.Recorder, "keeps_workspaces", keeps_workspaces)
    assert object.__new__(capture.Recorder).cublas_allocates == allocates


@pytest.mark.parametrize(
    ("allocates", "room", "captured"), [(False, False, True), (True, False, False), (True, True, True)]
)
def test_a_product_that_allocates_its_workspace_needs_room(monkeypatch, allocates, room, captured):
    pytest.importorskip("triton")
    monkeypatch.setattr(store, "Recorder", stand_ins.Recorder)
    monkeypatch.setattr(stand_ins.Recorder, "cublas_allocates", allocates)
    context = StageContext(room)
    with Pinned([], CPU) as pinned:
        _, outcome = (context.graphs.run("key", pinned, context.multiply, context) for _ in range(2))
    assert outcome.captured == captured
    assert captured or "TORCH_CUBLAS_WORKSPACE_CACHE=1" in outcome.refusal.fix


@pytest.mark.parametrize(("cards", "calls"), [(1, 1), (2, 0)])
def test_they_are_freed_only_where_no_other_card_can_be_using_one(monkeypatch, cards, calls):
    freed = []
    monkeypatch.setattr(capture, "_idle_streams", {CPU: [object()]})
    monkeypatch.setattr(capture, "_any_graph_lives", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cards)
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: freed.append(1), raising=False)
    rotation = hadamard(16, CPU)
    capture.free_workspaces()
    assert len(freed) == calls
    assert (hadamard(16, CPU) is rotation) == (not calls)


@pytest.fixture
def frees(monkeypatch):
    while gc.collect():  # earlier tests' models
        pass
    calls = []
    monkeypatch.setattr(state, "_states", WeakKeyDictionary())
    monkeypatch.setattr(state, "free_workspaces", lambda: calls.append(1))
    return calls


def test_a_dropped_model_frees_them_once_and_only_on_the_thread_that_ran_it(frees):
    state.state_for(torch.nn.Identity(), CPU)
    with ThreadPoolExecutor() as other_thread:
        other_thread.submit(gc.collect).result()
    assert not frees
    gc.collect()
    gc.collect()
    assert frees == [1]


def test_they_are_freed_after_the_graphs_of_a_model_in_a_reference_cycle(frees, monkeypatch):
    network = torch.nn.Identity()
    network.forward = network.forward  # as a pack that patches it leaves it
    state.state_for(network, CPU).arena.take("rows", (1,), torch.uint8)
    graphs = ref(state.find_state(network).graphs)
    monkeypatch.setattr(state, "free_workspaces", lambda: frees.append(graphs()))
    del network
    gc.collect()
    gc.collect()
    assert frees == [None]


def test_they_stay_while_another_model_runs_or_is_about_to_capture(frees):
    networks, context = [torch.nn.Identity() for _ in range(2)], StageContext(room=True)
    unloaded, other = (state.state_for(network, CPU) for network in networks)
    other.running = True
    unloaded.free_vram()
    with Pinned([], CPU) as pinned:
        other.graphs.run("stage", pinned, context.multiply, context)
    other.finish()
    unloaded.free_vram()
    assert not frees
    other.free_vram()
    assert frees == [1]
