"""Run many varied prompts in one real server, among cancels and errors, and check results and VRAM."""

import argparse
import shlex
import tempfile
import time
import uuid
from collections import Counter
from dataclasses import replace
from pathlib import Path

from ...api_workflows.client import Client, Result
from ..arguments import picture_side, positive
from ..host import ToolError
from ..recipe import TEXT_QKV
from ..server import Server
from ..server.workflow import Workflow
from .plan import STOCKS_BITS, Job, plan_laps, plan_upsets

MB = 10**6
MOST_GROWTH = 100 * MB  # from the first lap's peak to the second's
MOST_LEFT = 100 * MB  # after /free, above what stock leaves
LORA_TARGETS = (*TEXT_QKV, "attn.to_out.0", "txt_mod.1")
ENDLESS = 5000  # steps of a prompt that is there to be cancelled
NO_ROOM = ("too little VRAM", "do not fit")  # in the reasons for which a capped card may go without graphs
REPORT_EVERY = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompts", type=positive, default=200, help="default: %(default)s")
    add("--blocks", type=positive, default=2, help="of the seeded model and LoRAs; default: %(default)s")
    add("--size", type=picture_side, default=512, metavar="PIXELS", help="the largest side; default: %(default)s")
    add("--seed", type=int, default=0, help="chooses the prompts")
    add("--vram", type=positive, metavar="GIB", help="leave the server only this much of the card")
    add("--encoder", type=positive, metavar="MB", help="run a stand-in text encoder of this size before each prompt")
    add("--file", type=Path, help="a bf16 diffusion model, in place of the seeded one")
    add("--log", type=Path, metavar="FILE", help="keep the server's log here")
    add("--flags", type=shlex.split, default=[], help="for ComfyUI, such as --flags='--disable-cuda-malloc'")


def run(options: argparse.Namespace) -> int:
    if options.file is not None and not options.file.is_file():
        raise ToolError(f"There is no file {options.file}.")
    with (
        tempfile.TemporaryDirectory(prefix="qwen-fast-soak-") as name,
        Server(options.flags, log=options.log) as server,
    ):
        from ..bench.card import Card  # these load torch, which other commands must not
        from ..seeded import write_lora_file, write_model_file

        folder = Path(name)
        print("Writing seeded files while the server starts.", flush=True)
        file = options.file or write_model_file(folder / "seeded.safetensors", blocks=options.blocks)
        for seed, lora in enumerate("ab"):
            path = folder / f"{lora}.safetensors"
            server.add_model("loras", write_lora_file(path, options.blocks, targets=LORA_TARGETS, seed=seed))
        soak = Soak(server.client, server.add_model("diffusion_models", file), options.encoder, bool(options.vram))
        card = Card()
        card.cap(options.vram)
        soak.run(*plan_laps(options.prompts, options.size, options.seed))
    print(f"FAILED: {len(soak.faults)} faults, the first: {soak.faults[0]}" if soak.faults else "PASSED", flush=True)
    return int(bool(soak.faults))


def memory_faults(peaks: list[int], left: int, stock_left: int) -> list[str]:
    faults = []
    if (growth := peaks[-1] - peaks[0]) > MOST_GROWTH:
        faults.append(f"VRAM does not level off: the second lap peaks {growth / MB:.0f} MB above the first")
    if (excess := left - stock_left) > MOST_LEFT:
        faults.append(f"after /free, {excess / MB:.0f} MB more VRAM is in use than stock leaves")
    return faults


class Soak:
    def __init__(self, client: Client, file: str, encoder: int | None = None, capped: bool = False) -> None:
        self.faults: list[str] = []
        self._client, self._file, self._encoder, self._capped = client, file, encoder, capped
        self._hashes: dict[Job, str] = {}
        self._counts: Counter[str] = Counter()
        self._started = time.monotonic()
        self._on_card = False

    def run(self, *laps: list[Job]) -> None:
        self._record_stock([job for job in laps[0] if job.mode in STOCKS_BITS])
        stock_left = self._left_after_free()
        self._on_card = stock_left > 0
        peaks = [self._lap(jobs) for jobs in laps if jobs]
        left = self._left_after_free()
        self._say(", ".join(f"{name}: {count}" for name, count in self._counts.items()))
        if not self._on_card:
            self._say("VRAM is not checked, since there is no NVIDIA card.")
            return
        shown = " then ".join(f"{peak / MB:.0f}" for peak in peaks)
        self._say(f"VRAM in MB: peak {shown}; after /free {left / MB:.0f}, and {stock_left / MB:.0f} for stock")
        for fault in memory_faults(peaks, left, stock_left):
            self._fault(fault)

    def _record_stock(self, jobs: list[Job]) -> None:
        """Before any of our nodes has run in this server."""
        self._say(f"Running {len(jobs)} prompts on stock ComfyUI.")
        # On Hopper, PyTorch gives a process's very first attention call to cuDNN, so stock never repeats that prompt.
        self._client.run(self._workflow(replace(jobs[0], mode=None)))
        for job in sorted(jobs, key=lambda job: str(job.lora)):
            result = self._client.run(self._workflow(replace(job, mode=None)))
            self._hashes[job] = result.outputs["sink"]["latent"][0]["sha256"]

    def _lap(self, jobs: list[Job]) -> int:
        """Returns the most VRAM that stayed in use after a prompt."""
        upsets, peak = plan_upsets(len(jobs)), 0
        for index, job in enumerate(jobs):
            if index in upsets:
                self._upset(upsets[index], job)
            result = self._client.run(self._workflow(job))
            self._check(job, result)
            peak = max(peak, _vram(result))
            if self._counts["prompts"] % REPORT_EVERY == 0 or index == len(jobs) - 1:
                self._say(f"{self._counts['prompts']} prompts, {len(self.faults)} faults, VRAM peak {peak / MB:.0f} MB")
        return peak

    def _check(self, job: Job, result: Result) -> None:
        latent, status = result.outputs["sink"]["latent"][0], result.status("sampler")
        self._counts.update({"prompts": 1, **status["graphs"]})
        if not latent["finite"]:
            self._fault(f"the result is not finite: {job}")
        if job in self._hashes:
            self._counts["compared with stock" if job.mode in STOCKS_BITS else "compared with a repeat"] += 1
        if self._hashes.setdefault(job, latent["sha256"]) != latent["sha256"]:
            self._fault(f"the result differs from {'stock' if job.mode in STOCKS_BITS else 'its first run'}: {job}")
        if job.mode != "off" and (status["blocks"]["stock"] or (self._on_card and not status["graphs"]["replays"])):
            graphs = status["features"]["cuda_graph"]
            if self._capped and any(words in graphs.get("reason", "") for words in NO_ROOM):
                self._counts[f"{job.mode} without room for graphs"] += 1
            else:
                self._fault(f"the fast path did not run: {job}: {graphs}")

    def _upset(self, kind: str, job: Job) -> None:
        if kind == "cancel in capture" and (job.mode == "off" or not self._on_card):
            kind = "cancel"
        self._counts[kind] += 1
        if kind in ("unload", "free"):
            self._client.free(cache=kind == "free")
            return
        # Longer than any planned prompt, so that its graphs are still to be captured.
        job = replace(job, tokens=job.tokens + 128)
        if kind == "cancel":
            prompt = self._client.submit(self._workflow(replace(job, steps=ENDLESS, batch=1)))
            self._client.wait_for_event(prompt, "progress")
            self._client.interrupt()
        else:
            prompt = self._client.submit(self._workflow(job, kind))
        result = self._client.wait(prompt)
        if not ("OutOfMemory" in (result.error or "") if kind == "out of memory" else result.interrupted):
            self._fault(f"{kind} ended in {result.error or 'success'}: {job}")

    def _left_after_free(self) -> int:
        self._client.free()
        flow = Workflow()
        flow.add("vram", "VramInUse")
        result = self._client.run(flow)
        if left := _vram(result):  # these figures tell live tensors from a pool's slack and the driver's own use
            allocated, reserved = _vram(result, "allocated"), _vram(result, "reserved")
            self._say(f"After /free, PyTorch has {allocated / MB:.0f} MB allocated and {reserved / MB:.0f} reserved.")
        return left

    def _workflow(self, job: Job, fault: str = "none") -> Workflow:
        flow = Workflow()
        model = flow.load(self._file, "UNETLoader", job.weight_dtype)
        if job.lora is not None:
            model = flow.lora(model, f"{job.lora[0]}.safetensors", job.lora[1])
        if job.mode is not None:
            model = flow.speed_mode(model, job.mode)
        text = flow.conditioning("positive", job.tokens, job.seed, nonce=uuid.uuid4().hex)
        if self._encoder:
            encoder = flow.add("encoder", "LoadBallastEncoder", megabytes=self._encoder)
            text = flow.add("encode", "RunBallastEncoder", encoder=encoder, text=text)
        latent = flow.sample(
            model,
            "KSampler" if job.mode is None else "QwenFastSampler",
            positive=text,
            latent_image=flow.add(
                "fault", "ArmFault", latent=flow.empty_latent(job.width, job.height, job.batch), fault=fault
            ),
            seed=job.seed,
            steps=job.steps,
            cfg=job.cfg,
        )
        flow.sink(latent)
        flow.add("vram", "VramInUse", after=latent)
        return flow

    def _fault(self, fault: str) -> None:
        self.faults.append(fault)
        self._say(f"FAULT: {fault}")

    def _say(self, line: str) -> None:
        print(f"{time.monotonic() - self._started:5.0f} s  {line}", flush=True)


def _vram(result: Result, figure: str = "bytes") -> int:
    return int(result.outputs["vram"][figure][0])
