"""A pack that wraps the model's forward with a method of its own."""

import gc
import weakref
from types import MethodType

import comfy.model_management
from comparing import narrow
from sampling import assert_fast_path, moded, sample


def test_the_model_is_freed_once_it_is_unloaded():
    def sampled():
        ours = moded(narrow(1))
        network = ours.model.diffusion_model
        forward = network._forward
        network._forward = MethodType(lambda self, *args, **kwargs: forward(*args, **kwargs), network)
        sample(ours, steps=1)
        assert_fast_path(ours, graphs=False)
        return weakref.ref(network)

    network = sampled()
    comfy.model_management.unload_all_models()
    gc.collect()
    gc.collect()  # the first frees the MODEL, whose finaliser lets go of more
    assert network() is None
