"""Print the card, the versions and what each kernel would do, ready for a bug report."""

import argparse
import json
import os
from pathlib import Path

from .host import ToolError, nvidia_card_is_there, start_host


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--comfyui", type=Path, metavar="DIR", help="the ComfyUI folder; default: $COMFYUI_PATH")
    parser.add_argument("--no-probe", action="store_true", help="do not compile and launch a trial kernel")
    parser.add_argument("--json", action="store_true", help="print JSON, with the keys of GET /qwen_fast/status")


def run(options: argparse.Namespace) -> int:
    """Fails if the kernels cannot run on an NVIDIA card that is there. Without one, a fallback is to be expected."""
    if options.comfyui is not None:
        os.environ["COMFYUI_PATH"] = str(options.comfyui)
    try:
        start_host()
    except (ImportError, AttributeError) as error:
        raise ToolError(
            f"ComfyUI does not start here ({type(error).__name__}: {error}). Use the Python that runs ComfyUI, "
            "and update ComfyUI. A running server gives the same report at /qwen_fast/status."
        ) from error
    from ..model_patch import diagnosis

    found = diagnosis.diagnose(probe=not options.no_probe)
    print(json.dumps(found, indent=2) if options.json else diagnosis.as_text(found))
    falls_back = any(feature["state"] == "fallback" for feature in found["features"].values())
    if falls_back and nvidia_card_is_there():
        raise ToolError("This machine has an NVIDIA card, and the kernels cannot run on it.")
    return 0
