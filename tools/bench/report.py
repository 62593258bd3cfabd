"""Sets the contenders' prompts side by side, and keeps the output folder current."""

import json
import statistics
from collections.abc import Iterator
from pathlib import Path

from ...api_workflows.client import Json, Result
from ..server import Server
from .contenders import MODES, STOCK
from .steps import floor, step_figures
from .table import table

WHOLE = "whole prompt"
SHORTEST_SHOWN = 0.005  # seconds
SAME_BUT_FOR_VRAM = ("workflow", "contender")
FILES = REPORT, TEXT, PROFILES, LOG = "report.json", "report.txt", "profiles.txt", "servers.log"
STEP_ROWS = (
    ("step, ms", "ms", "{:.1f}"),
    ("  its floor", "floor_ms", "{:.1f}"),
    ("    compute", "compute_ms", "{:.1f}"),
    ("    copy", "copy_ms", "{:.1f}"),
    ("block calls replayed", "replayed", "{:.1%}"),
)


class Report:
    def __init__(self, folder: Path | None, settings: Json) -> None:
        self._folder, self._settings = folder, settings
        self._runs: list[Json] = []
        self._logged = 0
        self._bandwidth: float | None = None
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
            for name in FILES:
                (folder / name).unlink(missing_ok=True)

    @property
    def failed(self) -> bool:
        return any("failed" in run for run in self._runs)

    def set_bandwidth(self, bytes_per_second: float) -> None:
        self._bandwidth = bytes_per_second
        self._settings["GB/s to the card"] = round(bytes_per_second / 1e9, 1)

    def begin_server(self, server: Server) -> None:
        stats = server.client.get("/system_stats")
        versions = {"ComfyUI": stats["system"]["comfyui_version"], "torch": stats["system"]["pytorch_version"]}
        self._settings = {"device": stats["devices"][0]["name"], **versions} | self._settings
        self._logged = 0

    def begin(self, workflow: str, vram: int | None, contender: str, new_server: bool) -> Json:
        """A record for the caller to fill."""
        run = {"workflow": workflow, "vram": vram, "contender": contender, "new_server": new_server}
        self._runs.append(run | {"prompts": [], "profile": {}})
        return self._runs[-1]

    def title(self, run: Json) -> str:
        return f"{_job(run)}, {run['contender']}"

    def save(self, server: Server) -> None:
        """Works out the last record's figures. Stock's come before any that are compared with them."""
        run = self._runs[-1]
        stock = next((other for other in self._runs if other["contender"] == STOCK and _job(other) == _job(run)), {})
        run["times"] = _times(run["prompts"][1:], {} if stock is run else stock.get("times", {}))
        run["remarks"] = list(dict.fromkeys(_remarks(run)))
        run["step"] = step_figures(run["prompts"][1:])
        self._add_floors([other for other in self._runs if all(other[key] == run[key] for key in SAME_BUT_FOR_VRAM)])
        if self._folder is None:
            return
        log = server.log_text()
        with (self._folder / LOG).open("a", encoding="utf-8") as logs:
            logs.write(f"\n==== {self.title(run)} ====\n{log[self._logged :]}")
        self._logged = len(log)
        content = json.dumps({"settings": self._settings, "runs": self._runs}, indent=1)
        for name, text in ((REPORT, content), (TEXT, self.text()), (PROFILES, "\n".join(self._profiles()))):
            if text:
                partial = self._folder / f"{name}.part"
                partial.write_text(text + "\n", encoding="utf-8")
                partial.replace(self._folder / name)

    def text(self) -> str:
        lines = [", ".join(f"{name} {value}" for name, value in self._settings.items())]
        for job in dict.fromkeys(map(_job, self._runs)):
            runs = [run for run in self._runs if _job(run) == job and "times" in run]
            remarks = (f"{run['contender']}: {remark}" for run in runs for remark in run["remarks"])
            lines += ["", table(list(_rows(job, runs))) or job, *remarks]
        return "\n".join(lines)

    def _add_floors(self, runs: list[Json]) -> None:
        """The run on the whole card may come before or after those under a cap."""
        on_whole_card: Json = next((run["step"] for run in runs if not run["vram"]), {})
        for run in runs:
            if run["vram"] and run["step"]:
                run["step"] |= floor(run["step"], on_whole_card, self._bandwidth)

    def _profiles(self) -> Iterator[str]:
        for run in self._runs:
            for node, profile in run["profile"].items():
                if profile["python"]["wall_ms"] >= 1e3 * SHORTEST_SHOWN:
                    yield f"==== {self.title(run)}: {run['classes'][node]} ({node}) ===="
                    yield from (*_profile_lines(profile), "")


def _profile_lines(profile: Json) -> Iterator[str]:
    def ranked(entries: list[Json]) -> Iterator[str]:
        return (f"  {entry['ms']:9.2f} ms {entry['calls']:7} {entry['name'][:110]}" for entry in entries)

    if kernels := profile.get("kernels"):
        yield "  busy {busy_ms:.1f} ms of {wall_ms:.1f} ms, in {launches} launches".format(**kernels)
        yield from ranked(kernels["top"])
    python = profile["python"]
    yield from (f"  Python, cumulative, of {python['wall_ms']:.1f} ms", *ranked(python["cumulative"]))
    yield from ("  Python, own time", *ranked(python["own"]))


def _job(run: Json) -> str:
    return f"{run['workflow']} in {run['vram']} GiB" if run["vram"] else str(run["workflow"])


def _times(later: list[Json], stock: Json) -> Json:
    """For the whole prompt and each node: median, range and speed-up. A node that was cached took no time."""
    prompts = [{WHOLE: prompt["seconds"], **prompt["nodes"]} for prompt in later]
    times = {}
    for name in dict.fromkeys(name for prompt in prompts for name in prompt):
        seconds = [prompt.get(name, 0) for prompt in prompts]
        times[name] = {"median": statistics.median(seconds), "least": min(seconds), "most": max(seconds)}
        if name in stock and times[name]["median"]:
            times[name]["speed_up"] = stock[name]["median"] / times[name]["median"]
    return times


def _remarks(run: Json) -> Iterator[str]:
    if "failed" in run:
        yield f"FAILED: {run['failed'].splitlines()[0][:400]}"
    if run["vram"] and run["new_server"] and abs(run.get("free_gib", run["vram"]) - run["vram"]) > 0.5:
        yield f"{run['free_gib']} GiB were free, so something else took or gave back VRAM"
    for prompt in run["prompts"]:
        if prompt.get("flat"):
            yield "a saved picture is one flat colour"
        for status in prompt["statuses"]:
            blocks, encoder = status["blocks"], status["features"].get("text_encoder", {})
            if on_stock_blocks(status):
                yield f"{blocks['stock']} block calls were stock's, and {blocks['pack']} ours. {status['summary']}"
            elif status["verdict"] != "sped up":
                yield status["summary"]
            if encoder.get("state") != "active":
                yield f"text encoder {encoder.get('state', 'unseen')}: {encoder.get('reason', 'it left no status')}"
            if _fell_back(status, "vae"):
                yield f"VAE fallback: {status['features']['vae']['reason']}"


def _fell_back(status: Json, feature: str) -> bool:
    return bool(status["features"].get(feature, {}).get("state") == "fallback")


def statuses_of(result: Result) -> list[Json]:
    return [result.status(node) for node, output in result.outputs.items() if "qwen_fast" in output]


def on_stock_blocks(status: Json) -> bool:
    return bool(status["blocks"]["stock"] or not status["blocks"]["pack"])


def _rows(job: str, runs: list[Json]) -> Iterator[dict[str, str]]:
    """A column for each contender."""
    classes = {key: name for run in runs for key, name in run.get("classes", {}).items()}
    shown = (name for run in runs for name, time in run["times"].items() if time["median"] >= SHORTEST_SHOWN)
    nodes = {name: f"  {classes[name]} ({name})" for name in shown if name != WHOLE}
    sides = sorted({prompt["side"] for run in runs for prompt in run["prompts"] if "side" in prompt})
    columns = {run["contender"]: _cells(run, nodes, sides) for run in runs}
    for label in next(iter(columns.values()), {}):
        if any(cells[label] for cells in columns.values()):
            yield {job: label} | {contender: cells[label] or "-" for contender, cells in columns.items()}


def _cells(run: Json, nodes: dict[str, str], sides: list[int]) -> dict[str, str]:
    def median(name: str) -> str:
        time = run["times"].get(name, {})
        forms = {"median": "{:.3f}", "speed_up": " {:.2f}x"}
        return "".join(form.format(time[key]) for key, form in forms.items() if key in time)

    first, later, rates = run["prompts"][:1], run["prompts"][1:], run.get("per_minute", {})
    ram = run.get("peak_ram_gib")
    return {
        "first prompt, s": "".join(f"{p['seconds']:.2f}{'' if run['new_server'] else ' (used server)'}" for p in first),
        "later prompts, median s": median(WHOLE),
        "  range": "{least:.3f} to {most:.3f}".format_map(run["times"][WHOLE]) if later else "",
        **{label: median(name) for name, label in nodes.items()},
        **{label: form.format(run["step"][key]) if key in run["step"] else "" for label, key, form in STEP_ROWS},
        "peak RAM, GiB": f"{ram['resident']:.2f}" if ram else "",
        "  pinned": f"{ram['pinned']:.2f}" if ram else "",
        "kernels compiled after warm-up": "" if run.get("compiled") is None else str(run["compiled"]),
        **_rotation_cells(later, sides),
        "pictures a minute, directly": f"{rates['direct']:.1f}" if rates else "",
        "  through serve": f"{rates['serve']:.1f} {rates['serve'] / rates['direct']:.2f}x" if "serve" in rates else "",
        "pixels, first prompt": _pixels(first),
        "pixels, later prompts": _pixels(later),
        "fast path": _fast_path(run),
    }


def _rotation_cells(prompts: list[Json], sides: list[int]) -> dict[str, str]:
    """Each has a figure for the first round and one for the second."""
    cells = {}
    for label, key in (("s", "seconds"), ("peak GiB", "peak_vram_gib")):
        for side in sides:
            cells[f"{side} pixels, {label}"] = " ".join(
                f"{p[key]:.2f}" for p in prompts if p["side"] == side and p[key]
            )
    return cells


def _pixels(prompts: list[Json]) -> str:
    """Against stock's. The PSNR is the lowest."""
    if not prompts or not all("equal" in prompt for prompt in prompts):
        return ""
    if all(prompt["equal"] for prompt in prompts):
        return "equal, but flat" if any(prompt["flat"] for prompt in prompts) else "equal"
    ratios = [prompt["psnr"] for prompt in prompts if "psnr" in prompt]
    return f"PSNR {min(ratios):.1f} dB" if ratios else "differ"


def _fast_path(run: Json) -> str:
    statuses = [status for prompt in run["prompts"] for status in prompt["statuses"]]
    if run["contender"] not in MODES or not statuses:
        return ""
    if any(map(on_stock_blocks, statuses)):
        return "NO: stock blocks"
    for feature, name in (("text_encoder", "encoder"), ("vae", "VAE")):
        if any(_fell_back(status, feature) for status in statuses):
            return f"NO: {name} fallback"
    return next((str(status["verdict"]) for status in statuses if status["verdict"] != "sped up"), "ran")
