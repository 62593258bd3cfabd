"""A workflow with its input pictures."""

import base64
import json
from dataclasses import dataclass
from pathlib import Path

from ...api_workflows.client import Json, WorkflowError, checked_workflow, image_loaders, read_workflow

MODEL_INPUTS = ("unet_name", "ckpt_name")


@dataclass(frozen=True)
class Job:
    workflow: Json
    images: dict[str, bytes]  # by the name that the workflow has for each

    @classmethod
    def read(cls, path: Path, comfyui: Path) -> "Job":
        """Each of its pictures lies beside it, or in ComfyUI's input folder."""
        workflow, images, folders = read_workflow(path), {}, (path.parent, comfyui / "input")
        for name in (workflow[key]["inputs"].get("image") for key in image_loaders(workflow)):
            if isinstance(name, str):
                files = (folder / name.removesuffix(" [input]") for folder in folders)
                if (file := next(filter(Path.is_file, files), None)) is None:
                    raise WorkflowError(f"{path} loads {name}, which is neither beside it nor in {folders[1]}.")
                images[name] = file.read_bytes()
        return cls(workflow, images)

    @classmethod
    def parse(cls, body: bytes) -> "Job":
        """From a request: `{"prompt": workflow, "images": {name: base64}}`."""
        try:
            content = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise WorkflowError(f"The request is not valid JSON: {error}") from None
        if not isinstance(content, dict) or "prompt" not in content:
            raise WorkflowError('The request needs a workflow in API format under "prompt".')
        workflow, encoded = checked_workflow(content["prompt"], '"prompt"'), content.get("images", {})
        try:
            images = {name: base64.b64decode("".join(text.split()), validate=True) for name, text in encoded.items()}
        except (AttributeError, ValueError):
            raise WorkflowError('"images" has to give each picture\'s name its file, in base64.') from None
        if unused := images.keys() - {text for _, text in _texts(workflow)}:
            raise WorkflowError(f"No node of the workflow loads {', '.join(sorted(unused))}.")
        return cls(workflow, images)

    @property
    def model(self) -> str:
        """Its diffusion models' files; empty if it has none."""
        return ", ".join(sorted({text for name, text in _texts(self.workflow) if name in MODEL_INPUTS}))


def _texts(workflow: Json) -> list[tuple[str, str]]:
    inputs = (item for node in workflow.values() for item in node["inputs"].items())
    return [(name, value) for name, value in inputs if isinstance(value, str)]
