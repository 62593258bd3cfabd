"""Stand-ins for the two things that only a card has: the graph recorder, and dynamic VRAM's address range."""

from contextlib import nullcontext
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from qwen_fast.model_patch.graphs.capture import CaptureError


class Recording(TorchDispatchMode):
    """Like a CUDA graph, it repeats the very calls on the very tensors, and runs none of the Python around them.

    Unlike a capture, recording also computes, so the replay that always follows it is skipped.
    """

    def __init__(self):
        super().__init__()
        self._steps, self._replays = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function._schema.is_mutable:
            self._steps.append(lambda: function(*args, **(kwargs or {})))
        elif not _shares_memory(result, (args, kwargs)):
            self._steps.append(lambda: _overwrite(result, function(*args, **(kwargs or {}))))
        return result

    def launch(self, launch):
        with _disable_current_modes():
            launch()
        self._steps.append(launch)

    def replay(self):
        self._replays += 1
        for step in self._steps if self._replays > 1 else ():
            step()


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _shares_memory(result, operands):
    known = _tensors(operands)
    return any(torch._C._is_alias_of(x, y) for x in _tensors(result) for y in known)


def _overwrite(old, new):
    for target, source in zip(_tensors(old), _tensors(new), strict=True):
        target.copy_(source)


class Recorder:
    cublas_allocates = False

    def __init__(self, device):
        pass

    def record(self, work):
        from triton.runtime.interpreter import GridExecutor

        recording, launch = Recording(), GridExecutor.__call__

        def recorded(*args, **kwargs):
            recording.launch(lambda: launch(*args, **kwargs))

        try:
            with patch.object(GridExecutor, "__call__", recorded), recording:
                work()
        except Exception as error:
            raise CaptureError(repr(error)) from error
        return recording

    def has_its_workspace(self):
        return True

    def branch(self):
        return nullcontext()

    def close(self):
        pass


class AddressRange:
    """Has room below `limit`, counts pins, and changes its signature at each `evict`."""

    def __init__(self, limit=float("inf")):
        self.limit, self.pins, self._end, self._generation = limit, 0, 0, 0

    def hold(self, layer, loaded=False, size=1):
        layer._v, self._end = (self, self._end, size), self._end + size
        layer._v_signature = self._signature() if loaded else None

    def load(self, layer):
        layer._v_signature = self._signature()

    def evict(self):
        assert not self.pins
        self._generation += 1

    def loaded_size(self):
        return min(self._end, self.limit)

    def free_memory(self, size):
        self.evict()

    def prioritize(self):
        pass

    def fault(self, address, size):
        if address + size > self.limit:
            return None
        self.pins += 1
        return self._signature()

    def unpin(self, address, size):
        self.pins -= 1

    def _signature(self):
        return bytes([self._generation])
