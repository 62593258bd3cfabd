"""Sends a soak's prompts to one server, among cancels and errors, and checks their results and the memory in use."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ...api_workflows.client import Client, Json, PromptError, Result
from .contenders import STOCK
from .report import on_stock_blocks, statuses_of
from .soak_plan import CANCEL, CAPTURE, ENDLESS, OUT_OF_MEMORY, SIDE_STEP, STOCK_BITS, UNLOAD, Prompt, build

MB = 10**6
MAX_VRAM_GROWTH, MAX_RAM_GROWTH = 100 * MB, 500 * MB  # from the first lap to the second
MAX_LEFT = 100 * MB  # of VRAM after /free, above what stock leaves
NO_ROOM = ("too little VRAM", "do not fit")  # in the reasons for which a capped card may go without graphs
REPORT_EVERY = 20
Memory = Counter[str]  # bytes, by the names of the node MemoryInUse


class Soak:
    """`timeout` is for one prompt."""

    def __init__(self, client: Client, workflows: Mapping[str, Json], capped: bool, timeout: float) -> None:
        self.failures: list[str] = []
        self._client, self._workflows, self._capped, self._timeout = client, workflows, capped, timeout
        self._on_card = client.get("/system_stats")["devices"][0]["type"] == "cuda"
        self._checksums: dict[Prompt, Json] = {}
        self._counts: Counter[str] = Counter()
        self._started = time.monotonic()

    def run(self, laps: Sequence[Sequence[Prompt]]) -> None:
        self._record_stock([prompt for prompt in laps[0] if prompt.mode in STOCK_BITS] or laps[0][:1])
        stock_left, peaks, left = self._free(), [], []
        new_side = SIDE_STEP + max(max(prompt.size) for prompt in laps[0])
        for lap in filter(None, laps):
            peaks.append(self._lap(lap, new_side))
            if len(peaks) > 1:  # ComfyUI's cache may then drop the models, so that they are never unloaded
                self._memory_in_use()
            left.append(self._free())
        for failure in memory_failures(peaks, left, stock_left, self._capped):
            self._fail(failure)
        self._say(
            f"FAILED: {len(self.failures)} failures, the first: {self.failures[0]}" if self.failures else "PASSED"
        )

    def _record_stock(self, prompts: Sequence[Prompt]) -> None:
        """Before any of our nodes has run in this server."""
        self._say(f"Running {len(prompts)} prompts on stock ComfyUI.")
        # On Hopper, PyTorch gives a process's very first attention call to cuDNN, so stock never repeats that prompt.
        for prompt in (prompts[0], *sorted(prompts, key=lambda prompt: prompt.workflow)):
            result = self._client.run(self._build(replace(prompt, mode=STOCK)), self._timeout)
            if prompt.mode in STOCK_BITS:
                self._checksums[prompt] = _checksums(result)

    def _lap(self, prompts: Sequence[Prompt], new_side: int) -> Memory:
        """Returns the most that stayed in use after a prompt."""
        peak = Memory()
        for prompt in prompts:
            if prompt.disruption:
                self._disrupt(prompt.disruption, prompt, new_side)
            self._counts["prompts"] += 1
            try:
                result = self._client.run(self._build(prompt), self._timeout)
            except PromptError as error:
                self._fail(f"{error}: {prompt}")
                continue
            for failure in self._check(prompt, result):
                self._fail(f"{failure}: {prompt}")
            peak |= _memory(result)
            if self._counts["prompts"] % REPORT_EVERY == 0:
                progress = f"{self._counts['prompts']} prompts, {len(self.failures)} failures"
                self._say(f"{progress}; {prompt.workflow}, {prompt.mode}; {_in_mb(_memory(result))}")
        self._say(", ".join(f"{name}: {count}" for name, count in self._counts.items()))
        self._say(f"The lap's peaks: {_in_mb(peak)}")
        return peak

    def _check(self, prompt: Prompt, result: Result) -> Iterator[str]:
        checksums, against = _checksums(result), "stock" if prompt.mode in STOCK_BITS else "the first lap"
        self._counts[f"compared with {against}"] += prompt in self._checksums
        for node, expected in self._checksums.setdefault(prompt, checksums).items():
            if not checksums[node]["finite"]:
                yield f"the {node} is of values that are not finite"
            if checksums[node] != expected:
                yield f"the {node} differs from {against}"
        for status in statuses_of(result) if prompt.mode != "off" else ():
            self._counts.update(status["graphs"])
            if on_stock_blocks(status):
                yield f"stock's blocks ran ({status['summary']})"
            for name, feature in _missed_features(status, prompt.mode) if self._on_card else ():
                if self._capped and any(words in feature.get("reason", "") for words in NO_ROOM):
                    self._counts[f"{name} without room"] += 1
                else:
                    yield f"{name} did not run ({feature})"

    def _disrupt(self, kind: str, prompt: Prompt, new_side: int) -> None:
        """No planned prompt has `new_side`, so its graphs are still to be captured."""
        if kind == CAPTURE and not self._on_card:
            kind = CANCEL
        self._counts[kind] += 1
        if kind == UNLOAD:
            self._client.free(cache=False)
            return
        prompt = (
            replace(prompt, size=(new_side, new_side), batch=1) if kind == CAPTURE else replace(prompt, steps=ENDLESS)
        )
        prompt_id = self._client.submit(self._build(prompt, "none" if kind == CANCEL else kind))
        if kind == CANCEL:
            self._client.wait_for_event(prompt_id, "progress", self._timeout)
            self._client.interrupt()
        result = self._client.wait(prompt_id, self._timeout)
        if not ("OutOfMemory" in (result.error or "") if kind == OUT_OF_MEMORY else result.interrupted):
            self._fail(f"{kind} ended in {result.error or 'success'}: {prompt}")

    def _free(self) -> Memory:
        """It also empties ComfyUI's cache, so the next lap computes everything again."""
        self._client.free()
        left = self._memory_in_use()
        self._say(f"After /free: {_in_mb(left)}")
        return left

    def _memory_in_use(self) -> Memory:
        return _memory(self._client.run({"memory": {"class_type": "MemoryInUse", "inputs": {}}}, self._timeout))

    def _build(self, prompt: Prompt, fault: str = "none") -> Json:
        return build(self._workflows[prompt.workflow], prompt, fault)

    def _fail(self, failure: str) -> None:
        self.failures.append(failure)
        self._say(f"FAILURE: {failure}")

    def _say(self, line: str) -> None:
        print(f"{time.monotonic() - self._started:5.0f} s  {line}", flush=True)


def memory_failures(peaks: Sequence[Memory], left: Sequence[Memory], stock_left: Memory, capped: bool) -> Iterator[str]:
    """`left` is in use after each lap's /free. ComfyUI fills a capped card with weights, so its peak says nothing."""
    vram = "allocated" if capped else "vram"
    for growth, most, what in (
        (peaks[-1][vram] - peaks[0][vram], MAX_VRAM_GROWTH, "VRAM peaks higher in the second lap"),
        (left[-1]["vram"] - left[0]["vram"], MAX_VRAM_GROWTH, "the second lap leaves more VRAM in use"),
        (left[-1]["ram"] - left[0]["ram"], MAX_RAM_GROWTH, "the second lap leaves more RAM in use"),
        (left[-1]["vram"] - stock_left["vram"], MAX_LEFT, "/free leaves more VRAM in use than it does for stock"),
    ):
        if growth > most:
            yield f"{what}, by {growth / MB:.0f} MB"


def _missed_features(status: Json, mode: str) -> Iterator[tuple[str, Json]]:
    """On some files and models, `exact` has no graphs by design."""
    features = status["features"]
    if not status["graphs"]["replays"] and (mode != "exact" or features["cuda_graph"]["state"] != "off"):
        yield "cuda_graph", features["cuda_graph"]
    for name in ("text_encoder", "vae"):
        if features.get(name, {}).get("state") == "fallback":
            yield name, features[name]


def _checksums(result: Result) -> Json:
    return {node: output["checksum"][0] for node, output in result.outputs.items() if "checksum" in output}


def _memory(result: Result) -> Memory:
    return Memory(result.outputs["memory"]["memory"][0])


def _in_mb(memory: Memory) -> str:
    return ", ".join(f"{name} {size / MB:.0f} MB" for name, size in memory.items())
