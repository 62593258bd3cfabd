"""Sends variants of the examples to one server, and times their stages."""

import itertools
import statistics
from collections.abc import Iterable
from typing import NamedTuple

from ...api_workflows.client import Result
from ..host import ToolError
from ..server import Server, examples
from ..server.examples import Json
from ..server.workflow import Workflow

STOCK = "stock"
SAMPLERS = ("QwenFastSampler", "KSampler")
ENCODERS = ("CLIPTextEncode", "TextEncodeQwenImageEditPlus", "SeededConditioning")


class Timing(NamedTuple):
    encoder: float
    sampler: float  # with the loading of weights and LoRAs
    picture: float  # the whole prompt, up to the decoded picture
    captures: int


def median(timings: Iterable[Timing]) -> Timing:
    """Of each time. Captures are added up."""
    *times, captures = zip(*timings, strict=True)
    encoder, sampler, picture = (round(statistics.median(column), 3) for column in times)
    return Timing(encoder, sampler, picture, sum(captures))


class Session:
    """`contender` is `stock` or a mode."""

    def __init__(self, server: Server, example: Json, contender: str, encoder: bool) -> None:
        self.server, self.example, self.contender, self._encoder = server, example, contender, encoder
        self._texts = (f"Harbour {count}, with {'very ' * (count % 16)}many boats" for count in itertools.count())
        self.last_status: Json | None = None

    def prompt(self, workflow: Json | None = None, decode: bool = True) -> Timing:
        """With a new text, of a new length."""
        flow = self._for_contender(examples.with_prompt(workflow or self.example, next(self._texts)))
        save = examples.node_id(flow, "SaveImage")
        source = flow[save]["inputs"]["images"] if decode else examples.inputs_of(flow, "VAEDecode")["samples"]
        flow[save] = {"class_type": "Sink", "inputs": {"value": source}}
        if self.contender != STOCK:
            examples.inputs_of(flow, "QwenKernelStatus")["after"] = source
        result = self.server.client.run(flow)
        if self.contender != STOCK:
            self.last_status = status = result.status(examples.node_id(flow, "QwenKernelStatus"))
            if status["blocks"]["stock"] or not status["blocks"]["pack"]:
                raise ToolError(f"The fast path did not run: {status}")
        captures = self.last_status["graphs"]["captures"] if self.last_status else 0
        return Timing(_spent(result, flow, ENCODERS), _spent(result, flow, SAMPLERS), result.seconds, captures)

    def warm(self, prompts: int, workflow: Json | None = None) -> Timing:
        self.prompt(workflow)
        return median(self.prompt(workflow) for _ in range(prompts))

    def encode(self, tokens: int) -> float:
        """The seconds for a new text of about that length, with nothing sampled."""
        flow = examples.with_prompt(self.example, next(self._texts).partition(",")[0] + " boat" * (tokens - 4))
        sink = {"class_type": "Sink", "inputs": {"value": [examples.prompt_node(flow), 0]}}
        return _spent(self._run_beside({"sink": sink}, flow), flow | {"sink": sink}, ENCODERS)

    def empty_card(self) -> None:
        """Cached nodes stay, so no file is opened again."""
        self._run_beside(Workflow(release={"class_type": "ReleaseMemory", "inputs": {"unload": True}}))

    def vram_in_use(self) -> int:
        result = self._run_beside(Workflow(vram={"class_type": "VramInUse", "inputs": {}}))
        return int(result.outputs["vram"]["bytes"][0])

    def _run_beside(self, nodes: Json, workflow: Json | None = None) -> Result:
        """ComfyUI drops the cached outputs of nodes that a prompt lacks, so the example comes too, with no output."""
        flow = self._for_contender(workflow or self.example)
        idle = {key: node for key, node in flow.items() if node["class_type"] not in ("SaveImage", "QwenKernelStatus")}
        return self.server.client.run(idle | nodes)

    def _for_contender(self, workflow: Json) -> Json:
        if self.contender == STOCK:
            workflow = examples.with_stock_nodes(workflow)
        else:
            workflow = examples.with_inputs(workflow, "QwenSpeedMode", mode=self.contender)
        return workflow if self._encoder else examples.without_encoder(workflow)


def _spent(result: Result, workflow: Json, classes: tuple[str, ...]) -> float:
    """From a node's start to the next one's, by when the messages arrived."""
    starts = [event for event in result.events if event["type"] == "executing"]
    spans = (
        (event["data"]["node"], later["arrived"] - event["arrived"]) for event, later in itertools.pairwise(starts)
    )
    return round(float(sum(seconds for node, seconds in spans if node and workflow[node]["class_type"] in classes)), 3)
