"""The example workflows as they were released. Users have saved copies, so these files are never edited."""

import json
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[1] / "workflows" / "released"
RELEASED = sorted(f"{file.parents[1].name}/{file.stem}" for file in FOLDER.glob("*/api_workflows/*.json"))


def released(name, form="api_workflows"):
    """`name` is one of `RELEASED`, and `form` the folder that the release had it in."""
    version, stem = name.split("/")
    return json.loads((FOLDER / version / form / f"{stem}.json").read_text(encoding="utf-8"))
