"""Our pause of ComfyUI's memory compiler. The tested ComfyUI has none, so there a model of its flag stands in."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import comfy.model_prefetch as host
import pytest

from qwen_fast.model_patch.host.prefetch import malloc_graph_paused


@pytest.fixture
def graph(monkeypatch):
    graph = SimpleNamespace(_comfy_active=True, paused=False)
    graph.pause, graph.resume = (lambda sync=False, to=to: setattr(graph, "paused", to) for to in (True, False))

    @contextmanager
    def pause():
        _ = graph._comfy_active and graph.pause()
        yield
        _ = graph._comfy_active and graph.resume()

    if not hasattr(host, "MALLOC_GRAPHS"):
        monkeypatch.setattr(host, "pause_malloc_graph", pause, raising=False)
    monkeypatch.setattr(host, "MALLOC_GRAPHS", {threading.get_ident(): graph}, raising=False)
    return graph


@pytest.mark.parametrize("inner", [malloc_graph_paused, lambda: host.pause_malloc_graph()], ids=["ours", "ComfyUI's"])
def test_a_pause_inside_ours_does_not_end_it(graph, inner):
    with malloc_graph_paused():
        with inner():
            assert graph.paused
        assert graph.paused
    assert (graph.paused, graph._comfy_active) == (False, True)


def test_a_record_that_begins_inside_can_be_paused(graph):
    graph._comfy_active = False
    with malloc_graph_paused():
        graph._comfy_active = True
        with malloc_graph_paused():
            assert graph.paused
        assert not graph.paused
    assert graph._comfy_active
