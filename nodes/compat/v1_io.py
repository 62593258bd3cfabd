"""The part of ComfyUI's V3 `io` that the nodes use, built on the V1 conventions that every ComfyUI loads."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any


class Input:
    def __init__(self, kind: str, name: str, optional: bool = False, options: Sequence[str] = (), **settings: Any):
        self.name, self.optional = name, optional
        self.declaration = (list(options) if kind == "COMBO" else kind, settings)


class Output:
    def __init__(self, kind: str, display_name: str | None = None, tooltip: str = "") -> None:
        self.kind, self.name, self.tooltip = kind, display_name or kind, tooltip


class _Kind:
    Type = Any

    def __init__(self, kind: str) -> None:
        self.kind, self.Input, self.Output = kind, partial(Input, kind), partial(Output, kind)


class MultiType:
    @staticmethod
    def Input(name: str, kinds: Sequence[_Kind], **settings: Any) -> Input:  # noqa: N802
        return Input(",".join(each.kind for each in kinds), name, **settings)


Boolean, Combo, Float, Int, String = map(_Kind, ("BOOLEAN", "COMBO", "FLOAT", "INT", "STRING"))
Clip, Conditioning, Image, Latent, Model, Vae = map(_Kind, ("CLIP", "CONDITIONING", "IMAGE", "LATENT", "MODEL", "VAE"))


@dataclass
class Schema:
    node_id: str
    display_name: str
    category: str
    description: str
    search_aliases: list[str]
    inputs: list[Input]
    outputs: list[Output]
    is_output_node: bool = False
    has_intermediate_output: bool = False


class NodeOutput:
    def __init__(self, *result: Any, ui: dict[str, Any] | None = None) -> None:
        self.as_v1 = {"result": result, "ui": ui} if ui else result


class ComfyNode:
    """A subclass has the class methods `define_schema` and `execute`, and may have `fingerprint_inputs`."""

    FUNCTION = "run"
    define_schema: Any
    execute: Any

    def __init_subclass__(cls) -> None:
        schema = cls.define_schema()
        attributes = {
            "CATEGORY": schema.category,
            "DESCRIPTION": schema.description,
            "SEARCH_ALIASES": schema.search_aliases,
            "RETURN_TYPES": tuple(output.kind for output in schema.outputs),
            "RETURN_NAMES": tuple(output.name for output in schema.outputs),
            "OUTPUT_TOOLTIPS": tuple(output.tooltip for output in schema.outputs),
            "OUTPUT_NODE": schema.is_output_node,
            "HAS_INTERMEDIATE_OUTPUT": schema.has_intermediate_output,
        }
        if fingerprint := getattr(cls, "fingerprint_inputs", None):
            attributes["IS_CHANGED"] = fingerprint
        for name, value in attributes.items():
            setattr(cls, name, value)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, dict[str, Any]]:  # noqa: N802
        types: dict[str, dict[str, Any]] = {"required": {}}
        for entry in cls.define_schema().inputs:
            types.setdefault("optional" if entry.optional else "required", {})[entry.name] = entry.declaration
        return types

    def run(self, **inputs: Any) -> Any:
        return self.execute(**inputs).as_v1
