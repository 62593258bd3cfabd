"""The prompts that are kept for Speed Mode's foot line."""

import weakref
from types import SimpleNamespace

from qwen_fast.nodes import history


class Nodes(dict):
    """A plain dictionary can have no weak reference."""


def test_a_prompt_is_kept_only_while_comfyui_has_it(monkeypatch):
    from execution import PromptQueue

    monkeypatch.setattr(history, "_prompts", {})
    queue, alive = PromptQueue(SimpleNamespace(queue_updated=lambda: None)), weakref.WeakValueDictionary()
    arriving = set(map(str, range(history.ARRIVING)))
    for name in ("done", "running", "waiting", "refused", *arriving):
        history.keep(name, alive.setdefault(name, Nodes()))
    for number, name in enumerate(("done", "running", "waiting")):
        queue.put((number, name, {}, {}, []))
    queue.task_done(queue.get()[1], {}, None)
    queue.get()
    history.forget_dropped(queue)
    assert set(alive) - arriving == {"done", "running", "waiting"}
    queue.wipe_history()
    history.forget_dropped(queue)
    assert set(alive) == {"running", "waiting", *arriving}
