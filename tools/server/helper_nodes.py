"""Nodes that only the demo, benchmark and test servers have. The pack does not register them."""

import hashlib
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.model_patcher
import comfy.ops
import folder_paths
import torch
from comfy.patcher_extension import WrappersMP
from comfy_api.latest import ComfyExtension, io

from ..seeded import seeded_conditioning
from . import faults
from .helper_routes import add_routes
from .profiling import KernelProfiler, PythonProfiler

BALLAST_WIDTH = 4096
CATEGORY = "Qwen Fast helpers"
LARGEST_SEED = 2**63 - 1

_profilers: list[KernelProfiler | PythonProfiler] = []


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
        report = {
            "sha256": hashlib.sha256(samples.view(torch.uint8).numpy()).hexdigest(),
            "shape": list(samples.shape),
            "finite": bool(samples.isfinite().all()),
        }
        if save:
            path = Path(folder_paths.get_output_directory()) / f"latent-{uuid.uuid4().hex}.pt"
            torch.save(samples, path)
            report["path"] = str(path)
        return io.NodeOutput(ui={"latent": [report]})


class Sink(io.ComfyNode):  # type: ignore[misc]
    """Ends a prompt as soon as its input is there."""

    @classmethod
    def define_schema(cls) -> Any:
        return io.Schema(node_id="Sink", category=CATEGORY, inputs=[io.AnyType.Input("value")], is_output_node=True)

    @classmethod
    def execute(cls, value: object) -> Any:
        return io.NodeOutput()


class ReleaseMemory(io.ComfyNode):  # type: ignore[misc]
    """Empties the allocator's cache, and with `unload` takes all weights off the card.

    ComfyUI drops the outputs of nodes that a prompt does not use. Linking `model` keeps its loader's.
    """

    @classmethod
    def define_schema(cls) -> Any:
        inputs = [io.Model.Input("model", optional=True), io.Boolean.Input("unload", default=False, optional=True)]
        return io.Schema(node_id="ReleaseMemory", category=CATEGORY, inputs=inputs, is_output_node=True)

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> str:
        return uuid.uuid4().hex

    @classmethod
    def execute(cls, model: Any = None, unload: bool = False) -> Any:
        while _profilers:  # left running by a prompt that failed
            _profilers.pop().stop()
        if unload:
            comfy.model_management.unload_all_models()
        comfy.model_management.soft_empty_cache()
        return io.NodeOutput()


class StartProfile(io.ComfyNode):  # type: ignore[misc]
    """Passes on the sampler's latent, so that it runs before the sampler."""

    @classmethod
    def define_schema(cls) -> Any:
        inputs = [io.Latent.Input("latent"), io.Combo.Input("profiler", options=["kernels", "python"])]
        return io.Schema(node_id="StartProfile", category=CATEGORY, inputs=inputs, outputs=[io.Latent.Output()])

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> str:
        return uuid.uuid4().hex

    @classmethod
    def execute(cls, latent: dict[str, Any], profiler: str) -> Any:
        on_cuda = comfy.model_management.get_torch_device().type == "cuda"
        _profilers.append(KernelProfiler(on_cuda) if profiler == "kernels" else PythonProfiler())
        return io.NodeOutput(latent)


class StopProfile(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> Any:
        inputs = [io.Latent.Input("latent")]
        return io.Schema(node_id="StopProfile", category=CATEGORY, inputs=inputs, is_output_node=True)

    @classmethod
    def execute(cls, latent: dict[str, Any]) -> Any:
        return io.NodeOutput(ui={"profile": [_profilers.pop().stop()]})


class ArmFault(io.ComfyNode):  # type: ignore[misc]
    """Passes on the sampler's latent, so that it runs before the sampler that is to meet the fault."""

    @classmethod
    def define_schema(cls) -> Any:
        inputs = [io.Latent.Input("latent"), io.Combo.Input("fault", options=list(faults.FAULTS))]
        return io.Schema(node_id="ArmFault", category=CATEGORY, inputs=inputs, outputs=[io.Latent.Output()])

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> str:
        return uuid.uuid4().hex

    @classmethod
    def execute(cls, latent: dict[str, Any], fault: str) -> Any:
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


class VramInUse(io.ComfyNode):  # type: ignore[misc]
    """Once the allocator's cache is empty: the driver's figure for the whole card, and PyTorch's. 0 without a card."""

    @classmethod
    def define_schema(cls) -> Any:
        inputs = [io.Latent.Input("after", optional=True)]
        return io.Schema(node_id="VramInUse", category=CATEGORY, inputs=inputs, is_output_node=True)

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> str:
        return uuid.uuid4().hex

    @classmethod
    def execute(cls, after: Any = None) -> Any:
        comfy.model_management.soft_empty_cache()
        device = comfy.model_management.get_torch_device()
        free = total = allocated = reserved = 0
        if device.type == "cuda":
            free, total = torch.cuda.mem_get_info(device)
            allocated, reserved = torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)
        return io.NodeOutput(ui={"bytes": [total - free], "allocated": [allocated], "reserved": [reserved]})


class LoadBallastEncoder(io.ComfyNode):  # type: ignore[misc]
    """Linear layers of a given size, which ComfyUI loads and evicts as it does a text encoder."""

    @classmethod
    def define_schema(cls) -> Any:
        inputs, outputs = [io.Int.Input("megabytes", min=1, max=2**15)], [io.Model.Output()]
        return io.Schema(node_id="LoadBallastEncoder", category=CATEGORY, inputs=inputs, outputs=outputs)

    @classmethod
    def execute(cls, megabytes: int) -> Any:
        layers = torch.nn.Sequential()
        weight = torch.eye(BALLAST_WIDTH, dtype=torch.float16)
        for _ in range(-(-megabytes * 10**6 // weight.nbytes)):
            layers.append(comfy.ops.manual_cast.Linear(BALLAST_WIDTH, BALLAST_WIDTH, bias=False, dtype=weight.dtype))
            layers[-1].weight = torch.nn.Parameter(weight, requires_grad=False)
        patcher = comfy.model_patcher.CoreModelPatcher(
            torch.nn.ModuleDict({"layers": layers}), comfy.model_management.get_torch_device(), torch.device("cpu")
        )
        patcher.is_clip = True
        return io.NodeOutput(patcher)


class RunBallastEncoder(io.ComfyNode):  # type: ignore[misc]
    """Reads all of the encoder's weights on the card, and passes the conditioning on."""

    @classmethod
    def define_schema(cls) -> Any:
        inputs, outputs = [io.Model.Input("encoder"), io.Conditioning.Input("text")], [io.Conditioning.Output()]
        return io.Schema(node_id="RunBallastEncoder", category=CATEGORY, inputs=inputs, outputs=outputs)

    @classmethod
    def execute(cls, encoder: Any, text: object) -> Any:
        comfy.model_management.load_models_gpu([encoder])
        x = torch.ones(1, BALLAST_WIDTH, dtype=torch.float16, device=encoder.load_device)
        if not torch.equal(encoder.model["layers"](x), x):
            raise RuntimeError("The encoder's weights were overwritten.")
        return io.NodeOutput(text)


class Helpers(ComfyExtension):  # type: ignore[misc]
    async def get_node_list(self) -> list[Any]:
        return [
            SeededConditioning,
            LatentSink,
            Sink,
            LoadBallastEncoder,
            RunBallastEncoder,
            ReleaseMemory,
            StartProfile,
            StopProfile,
            ArmFault,
            SpoilMode,
            VramInUse,
        ]


async def comfy_entrypoint() -> Helpers:
    from server import PromptServer

    add_routes(PromptServer.instance)
    return Helpers()
