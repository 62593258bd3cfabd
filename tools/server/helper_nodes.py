"""Nodes that only the demo, benchmark and test servers have. The pack does not register them."""

import hashlib
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import comfy.model_management
import folder_paths
import psutil
import torch
from comfy.patcher_extension import WrappersMP
from comfy_api.latest import ComfyExtension, io

from ..seeded import seeded_conditioning
from . import faults
from .helper_routes import add_routes

CATEGORY = "Qwen Fast helpers"
LARGEST_SEED = 2**63 - 1


class SeededConditioning(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> Any:
        return io.Schema(
            node_id="SeededConditioning",
            category=CATEGORY,
            inputs=[
                io.Int.Input("tokens", default=16, min=1, max=16384),
                io.Int.Input("seed", min=0, max=LARGEST_SEED),
                io.String.Input("references", optional=True, tooltip="Sizes in pixels, such as 1024x1024,512x768."),
                io.String.Input("method", optional=True, tooltip="The reference method; empty for the model's own."),
                io.Int.Input("masked", optional=True, min=0, tooltip="How many of the last tokens are masked."),
                io.Int.Input("zero_rows", optional=True, min=0, tooltip="How many of the first tokens are zero."),
                io.String.Input("nonce", optional=True, tooltip="Unused. A new value makes the sampler run again."),
            ],
            outputs=[io.Conditioning.Output()],
        )

    @classmethod
    def execute(
        cls, tokens: int, seed: int, references: str = "", method: str = "", nonce: str = "", **rows: int
    ) -> Any:
        sides = (size.split("x") for size in references.split(",") if size)
        sizes = [(int(width), int(height)) for width, height in sides]
        return io.NodeOutput(seeded_conditioning(tokens, seed, references=sizes, method=method or None, **rows))


class LatentSink(io.ComfyNode):  # type: ignore[misc]
    """Reports a latent's hash, and with `save` the path of a file that `torch.load` reads."""

    @classmethod
    def define_schema(cls) -> Any:
        inputs = [io.Latent.Input("latent"), io.Boolean.Input("save", default=False, optional=True)]
        return io.Schema(node_id="LatentSink", category=CATEGORY, inputs=inputs, is_output_node=True)

    @classmethod
    def execute(cls, latent: dict[str, Any], save: bool = False) -> Any:
        samples = latent["samples"].cpu().contiguous()
        report = _describe(samples)
        if save:
            path = Path(folder_paths.get_output_directory()) / f"latent-{uuid.uuid4().hex}.pt"
            torch.save(samples, path)
            report["path"] = str(path)
        return io.NodeOutput(ui={"latent": [report]})


class Checksum(io.ComfyNode):  # type: ignore[misc]
    """Of a latent or of pictures."""

    @classmethod
    def define_schema(cls) -> Any:
        inputs = [io.AnyType.Input("value")]
        return io.Schema(node_id="Checksum", category=CATEGORY, inputs=inputs, is_output_node=True)

    @classmethod
    def execute(cls, value: torch.Tensor | dict[str, Any]) -> Any:
        return io.NodeOutput(ui={"checksum": [_describe(value["samples"] if isinstance(value, dict) else value)]})


def _describe(tensor: torch.Tensor) -> dict[str, Any]:
    values = tensor.cpu().contiguous()
    return {
        "sha256": hashlib.sha256(values.view(torch.uint8).numpy().data).hexdigest(),
        "shape": list(values.shape),
        "finite": bool(values.isfinite().all()),
    }


class ArmFault(io.ComfyNode):  # type: ignore[misc]
    """Passes on the sampler's latent, so that it runs before that sampler, and after any conditioning it is given."""

    @classmethod
    def define_schema(cls) -> Any:
        inputs = [io.Latent.Input("latent"), io.Combo.Input("fault", options=list(faults.FAULTS))]
        inputs += [io.Conditioning.Input(name, optional=True) for name in ("positive", "negative")]
        return io.Schema(node_id="ArmFault", category=CATEGORY, inputs=inputs, outputs=[io.Latent.Output()])

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> str:
        return uuid.uuid4().hex

    @classmethod
    def execute(cls, latent: dict[str, Any], fault: str, **_: Any) -> Any:
        faults.arm(fault)
        return io.NodeOutput(latent)


def in_mode(mode: str, change: Callable[[torch.Tensor], torch.Tensor], model: Any) -> Any:
    """A clone on which each forward's result goes through `change`, in one mode."""

    def around(executor: Any, *args: Any, **kwargs: Any) -> Any:
        output = executor(*args, **kwargs)
        # A server loads tools/ as a package of its own, so `settings.KEY` cannot be imported here.
        return change(output) if executor.class_obj.current_patcher.get_attachment("qwen_fast").mode == mode else output

    clone = model.clone()
    clone.add_wrapper(WrappersMP.APPLY_MODEL, around)
    return clone


class SpoilMode(io.ComfyNode):  # type: ignore[misc]
    """In one mode, adds `error`, which may be "nan", to the last latent of each result."""

    @classmethod
    def define_schema(cls) -> Any:
        inputs = [io.Model.Input("model"), io.String.Input("mode"), io.String.Input("error")]
        return io.Schema(node_id="SpoilMode", category=CATEGORY, inputs=inputs, outputs=[io.Model.Output()])

    @classmethod
    def execute(cls, model: Any, mode: str, error: str) -> Any:
        def spoil(output: torch.Tensor) -> torch.Tensor:
            output[-1] += float(error)
            return output

        return io.NodeOutput(in_mode(mode, spoil, model))


class MemoryInUse(io.ComfyNode):  # type: ignore[misc]
    """Bytes of resident RAM, and once the allocator's cache is empty, of the whole card's VRAM and of PyTorch's."""

    @classmethod
    def define_schema(cls) -> Any:
        inputs = [io.AnyType.Input("after", optional=True)]
        return io.Schema(node_id="MemoryInUse", category=CATEGORY, inputs=inputs, is_output_node=True)

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> str:
        return uuid.uuid4().hex

    @classmethod
    def execute(cls, after: Any = None) -> Any:
        comfy.model_management.soft_empty_cache()
        device = comfy.model_management.get_torch_device()
        memory = {"ram": psutil.Process().memory_info().rss}
        if device.type == "cuda":
            free, total = torch.cuda.mem_get_info(device)
            allocated, reserved = torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)
            memory |= {"vram": total - free, "allocated": allocated, "reserved": reserved}
        return io.NodeOutput(ui={"memory": [memory]})


class Helpers(ComfyExtension):  # type: ignore[misc]
    async def get_node_list(self) -> list[Any]:
        return [SeededConditioning, LatentSink, Checksum, ArmFault, SpoilMode, MemoryInUse]


async def comfy_entrypoint() -> Helpers:
    from server import PromptServer

    add_routes(PromptServer.instance)
    return Helpers()
