"""Time the Lightning example from prompt text to PNG, beside the same workflow with stock nodes, on seeded files."""

import argparse
import json
import shutil
import statistics
import tempfile
import time
from contextlib import ExitStack
from itertools import product
from pathlib import Path

from ...api_workflows.client import PromptError, Result
from ..arguments import picture_side, positive, several_of, several_positive
from ..host import SHARED_MEMORY, ToolError, shared_memory_holds, start_host
from ..recipe import FULL_BLOCKS, LORA_RANK
from ..server import Server, examples
from ..server.examples import Json
from . import table

FULL_SIZE_BYTES, BF16_BYTES = 32 * 10**9, 41 * 10**9
EXAMPLE, STOCK = "example", "stock"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompts", type=positive, default=3, help="timed prompts after the first; default: 3")
    parser.add_argument(
        "--also", type=several_of(("exact", "8bit")), default=[], metavar="MODES", help="more modes: exact,8bit"
    )
    parser.add_argument("--compare", action="store_true", help="then run the comparison example on the same files")
    parser.add_argument("--output", type=Path, metavar="DIR", help="keeps the report, the log and the first pictures")
    parser.add_argument("--scratch", type=Path, metavar="DIR", help="for 30 GB of files; default: /dev/shm")
    parser.add_argument("--rank", type=positive, default=LORA_RANK, help="of the LoRA; default: %(default)s")
    rows = parser.add_argument_group(
        "a table of stages and cases, up to the decoded picture, in place of the plain run"
    )
    rows.add_argument("--vram", type=several_positive, default=[], metavar="GIB", help="free VRAM, such as 23,15,11")
    rows.add_argument("--cases", type=several_of(table.CASES), default=[], help=f"any of {','.join(table.CASES)}")
    rows.add_argument("--restarts", type=positive, default=1, help="first prompts to take the median of; default: 1")
    small = parser.add_argument_group("a smaller job, for a machine without a large card")
    small.add_argument("--blocks", type=positive, default=FULL_BLOCKS)
    small.add_argument("--size", type=picture_side, metavar="PIXELS")
    small.add_argument("--no-encoder", action="store_true", help="seeded conditioning in place of the text encoder")


def run(options: argparse.Namespace) -> int:
    if options.no_encoder and "edit" in options.cases:
        raise ToolError("The case edit needs the text encoder. Leave out --no-encoder.")
    started = time.perf_counter()
    example = examples.load(examples.LIGHTNING)
    if options.size:
        example = examples.with_inputs(example, "EmptySD3LatentImage", width=options.size, height=options.size)
    latent = examples.inputs_of(example, "EmptySD3LatentImage")
    job = {"width": latent["width"], "height": latent["height"], "blocks": options.blocks}
    report: Json = {"workflow": examples.LIGHTNING, **job, "text_encoder": not options.no_encoder, "runs": {}}
    log = options.output.absolute() / "example-server.log" if options.output else None
    with (
        tempfile.TemporaryDirectory(prefix="qwen-fast-example-", dir=_scratch(options)) as folder,
        ExitStack() as running,
    ):
        with_table = options.vram or options.cases
        count = 1 + len(table.jobs(options)) * options.restarts if with_table else 1
        servers = [running.enter_context(Server(log=None if index else log)) for index in range(count)]
        for (kind, file), server in product(_write_files(Path(folder), example, options), servers):
            server.add_model(kind, file)
        server = servers[0]
        report["host"] = server.client.get("/qwen_fast/status")
        print(f"{report['host']['text']}\n\nReady after {time.perf_counter() - started:.0f} s.", flush=True)
        if with_table:
            report["table"] = table.measure(example, options, servers)
            _save(report, options)
            print(f"\n{table.as_text(report['table'])}", flush=True)
        else:
            # The example goes first, so that the process's own warming up does not count in its favour.
            for name in (EXAMPLE, *options.also, STOCK):
                report["runs"][name] = _time(server, name, example, options)
                _save(report, options)
            print(f"\n{_summary(report)}", flush=True)
            if options.compare:
                _compare(server, latent, options)
    return int(any("error" in timed for timed in report["runs"].values()))


def _save(report: Json, options: argparse.Namespace) -> None:
    if options.output:
        (options.output / "example.json").write_text(json.dumps(report, indent=1), encoding="utf-8")


def _scratch(options: argparse.Namespace) -> Path | None:
    return options.scratch or (
        SHARED_MEMORY if shared_memory_holds(FULL_SIZE_BYTES + BF16_BYTES * ("bf16" in options.cases)) else None
    )


def _write_files(folder: Path, example: Json, options: argparse.Namespace) -> list[tuple[str, Path]]:
    """Under the names that the example asks for, while the server starts."""
    start_host(["--cpu"])
    import torch

    from ..seeded import write_lora_file, write_model_file, write_vae_file
    from ..seeded.text_encoder import write_text_encoder_file

    def path(class_type: str, name: str) -> Path:
        return folder / str(examples.inputs_of(example, class_type)[name])

    model = write_model_file(path("QwenFastLoader", "unet_name"), blocks=options.blocks, format="fp8")
    lora = write_lora_file(path("LoraLoaderModelOnly", "lora_name"), options.blocks, rank=options.rank)
    files = [("diffusion_models", model), ("loras", lora), ("vae", write_vae_file(path("VAELoader", "vae_name")))]
    if "bf16" in options.cases:
        files.append(("diffusion_models", write_model_file(folder / table.BF16_FILE, blocks=options.blocks)))
    if not options.no_encoder:
        files.append(("text_encoders", write_text_encoder_file(path("CLIPLoader", "clip_name"))))
    torch.cuda.empty_cache()
    return files


def _time(server: Server, name: str, example: Json, options: argparse.Namespace) -> Json:
    """The first prompt has the example's own text. Each later one has a new text, of a new length."""
    if name == STOCK:
        server.client.free()
    elif name != EXAMPLE:
        example = examples.with_inputs(example, "QwenSpeedMode", mode=name)
    texts = [f"A harbour at dawn, with {'very ' * count}many small boats" for count in range(options.prompts)]
    timed: Json = {"seconds": [], "statuses": []}
    for index, workflow in enumerate([example, *(examples.with_prompt(example, text) for text in texts)]):
        workflow = examples.with_stock_nodes(workflow) if name == STOCK else workflow
        try:
            result = server.client.run(examples.without_encoder(workflow) if options.no_encoder else workflow)
        except PromptError as error:
            print(f"{name} failed: {error}", flush=True)
            return timed | {"error": str(error)}
        timed["seconds"].append(result.seconds)
        print(f"{name}, prompt {index + 1}: {result.seconds:.2f} s", flush=True)
        if name != STOCK:
            status = examples.node_id(workflow, "QwenKernelStatus")
            timed["statuses"].append(result.status(status))
            timed["status_text"] = result.outputs[status]["text"][0]
        if options.output and index == 0:
            shutil.copyfile(_picture(server, workflow, result), options.output / f"{name}.png")
    return timed | {"first": timed["seconds"][0], "warm": statistics.median(timed["seconds"][1:])}


def _compare(server: Server, latent: Json, options: argparse.Namespace) -> None:
    from PIL import Image

    workflow = examples.with_inputs(examples.load(examples.COMPARISON), "EmptySD3LatentImage", **latent)
    workflow[examples.node_id(workflow, "QwenFastLoader")]["class_type"] = "UNETLoader"  # its model is still loaded
    result = server.client.run(examples.without_encoder(workflow) if options.no_encoder else workflow)
    print(f"\n{result.outputs[examples.node_id(workflow, 'QwenSpeedCompare')]['text'][0]}")
    if options.output:
        with Image.open(_picture(server, workflow, result)) as sheet:
            sheet.save(options.output / "comparison.jpg")


def _picture(server: Server, workflow: Json, result: Result) -> Path:
    (saved,) = result.outputs[examples.node_id(workflow, "SaveImage")]["images"]
    return Path(server.output, saved["subfolder"], saved["filename"])


def _summary(report: Json) -> str:
    runs = report["runs"]
    encoder = "with" if report["text_encoder"] else "without"
    lines = [f"{timed['status_text']}\n" for timed in runs.values() if "status_text" in timed]
    lines.append(f"{report['width']}x{report['height']}, {report['blocks']} blocks, {encoder} the text encoder")
    lines.append(f"{'':<8}{'first':>10}{'warm':>10}{'speed-up':>10}")
    for name, timed in runs.items():
        if "error" in timed:
            lines.append(f"{name:<8}failed: {timed['error']}")
            continue
        speedup = f"{runs[STOCK]['warm'] / timed['warm']:.2f}x" if "warm" in runs[STOCK] else "-"
        lines.append(f"{name:<8}{timed['first']:>8.2f} s{timed['warm']:>8.2f} s{speedup:>10}")
    lines.append("First: example and stock load every file; another mode finds them loaded.")
    lines.append("Warm: the median of the later prompts, each with a new text. All times end at the saved PNG.")
    return "\n".join(lines)
