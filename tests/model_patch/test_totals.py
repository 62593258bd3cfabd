import gc

import comfy.model_management

from qwen_fast.model_patch import totals
from qwen_fast.model_patch.graphs.buffer import MIB, Buffer


def test_a_buffer_counts_for_as_long_as_it_holds_memory():
    device = comfy.model_management.get_torch_device()
    gc.collect()
    before, kept, dropped = totals.bytes_held(device.type), Buffer(device), Buffer(device)
    sizes = [len(buffer.hold(MIB)) for buffer in (kept, dropped)]
    assert totals.bytes_held(device.type) == before + sum(sizes)
    del dropped
    assert totals.bytes_held(device.type) == before + sizes[0]
    kept.clear()
    assert totals.bytes_held(device.type) == before
