"""Copy the pack into a ComfyUI's custom_nodes, or update a copy made this way. No package is installed."""

import argparse
import json
import os
import shutil
from pathlib import Path

from .checkout import ROOT
from .host import ToolError

FOLDER = "ComfyUI-Qwen-Fast"
RECORD = ".qwen-fast-files.json"  # marks a folder as ours, and lists the files that we may replace
DRAFT = f"{RECORD}.part"
PARTS = ("kernels", "model_patch", "nodes", "tools", "web", "locales", "example_workflows", "api_workflows")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--comfyui", type=Path, metavar="DIR", required=True, help="the folder that has custom_nodes")


def run(options: argparse.Namespace) -> int:
    print(f"Installed into {install(options.comfyui)}. Restart ComfyUI to load it.")
    return 0


def install(comfyui: Path) -> Path:
    packs = comfyui / "custom_nodes"
    if not packs.is_dir():
        raise ToolError(f"{comfyui} is not a ComfyUI folder: it has no custom_nodes.")
    target = packs / FOLDER
    if target.resolve() == ROOT:
        raise ToolError(f"{target} is the copy that is running, so there is nothing to install.")
    for other in packs.iterdir():
        if other != target and other.suffix != ".disabled" and _is_this_pack(other):
            raise ToolError(f"{other} already holds Qwen Fast. Update that copy, or remove it first.")
    old, new = _installed_files(target), pack_files()
    target.mkdir(exist_ok=True)
    _record(target, old | new)  # an install that is cut short can be run again
    for name in old | new:
        (target / name).unlink(missing_ok=True)
    for name in new:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(ROOT / name, target / name)
    _record(target, new)
    return target


def pack_files() -> set[str]:
    found = (file for part in PARTS for file in (ROOT / part).rglob("*") if file.is_file())
    names = (file.relative_to(ROOT) for file in found)
    return {"__init__.py", *(name.as_posix() for name in names if "__pycache__" not in name.parts)}


def _is_this_pack(folder: Path) -> bool:
    """Unlike `Path.is_file`, `isfile` is false in a folder that we may not read, such as lost+found."""
    return all(os.path.isfile(folder / name) for name in ("nodes/speed_mode.py", "model_patch/attach.py"))


def _installed_files(target: Path) -> set[str]:
    if not target.is_symlink() and not target.exists():
        return set()
    refusal = ToolError(f"{target} was not made by this command, so it stays as it is. Update it, or move it away.")
    if target.is_symlink() or (target / ".git").exists():
        raise refusal
    try:
        if {file.name for file in target.iterdir()} <= {DRAFT}:
            return set()
        names = set(json.loads((target / RECORD).read_text(encoding="utf-8") or "[]"))  # a crash can leave it empty
        inside = all((target / name).resolve().is_relative_to(target.resolve()) for name in names | pack_files())
    except (OSError, ValueError, TypeError):
        raise refusal from None
    if not inside:
        raise refusal
    return names


def _record(target: Path, names: set[str]) -> None:
    """The record is replaced whole: half of one, as a full disk leaves it, would lock us out of the folder."""
    (target / DRAFT).unlink(missing_ok=True)
    (target / DRAFT).write_text(json.dumps(sorted(names), indent=0), encoding="utf-8")
    (target / DRAFT).replace(target / RECORD)
