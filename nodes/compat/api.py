"""The `io` that the nodes are declared with: ComfyUI's V3 API if it has all that they use, else `v1_io`."""

import dataclasses
import inspect
from typing import TYPE_CHECKING

__all__ = ["HAS_V3", "io"]


def _has_v3() -> bool:
    try:
        from comfy_api.latest import ComfyExtension, io

        fields = {field.name for field in dataclasses.fields(io.Schema)}
        return (
            hasattr(ComfyExtension, "on_load")
            and fields >= {"search_aliases", "has_intermediate_output"}
            and "advanced" in inspect.signature(io.Combo.Input).parameters
        )
    except (ImportError, AttributeError, TypeError):
        return False


HAS_V3 = _has_v3()

if TYPE_CHECKING or HAS_V3:
    from comfy_api.latest import io
else:
    from . import v1_io as io
