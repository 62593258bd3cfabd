"""Runs jobs in turn. ComfyUI's folders hold the files of one job, so no workflow can name another's."""

import threading
import uuid
from collections.abc import Mapping

from ...api_workflows.client import Client, Json, PromptError, ServerError
from ..host import LAUNCH_ENVIRONMENT, ToolError
from .job import Job
from .setup import Setup
from .worker_process import WorkerProcess


class Worker:
    """Making one waits for ComfyUI to start. One thread at a time may `run`."""

    def __init__(self, setup: Setup, environment: Mapping[str, str] = LAUNCH_ENVIRONMENT, echo: bool = False) -> None:
        self.process = WorkerProcess(setup, environment, echo)
        self._abandoned = threading.Event()
        try:
            self._connect(setup)
        except BaseException:
            self.close()
            raise

    def run(self, job: Job, abandoned: threading.Event | None = None) -> Json:
        """The outputs by node, as in `/history`, but each of the `images` is its `filename` and its `data`.

        Setting `abandoned` cancels the prompt. After a `ServerError` the worker is of no more use.
        """
        self._abandoned = abandoned or threading.Event()
        try:
            names = {name: self._client.upload(name, picture) for name, picture in job.images.items()}
            workflow = {key: self._prepared(node, names) for key, node in job.workflow.items()}
            return {key: self._with_pictures(output) for key, output in self._outputs(workflow).items()}
        finally:
            self.process.delete_files()

    def set_switch(self, mode: str) -> None:
        """ComfyUI keeps it in its user folder."""
        self._client.post("/settings/QwenFast.Mode", mode)

    def status(self) -> Json:
        return dict(self._client.get("/qwen_fast/status"))

    def close(self) -> None:
        self.process.stop()

    def _connect(self, setup: Setup) -> None:
        self.process.wait_until_listening()
        self._client = Client(self.process.url, self._check)
        if str(self.process.folder) not in " ".join(self._client.get("/system_stats")["system"]["argv"]):
            raise ServerError(f"Another ComfyUI has taken {self.process.url}.")
        classes = self._client.get("/object_info")
        if "QwenSpeedMode" not in classes:
            raise ToolError(f"ComfyUI has not loaded Qwen Fast. Run: qwen-fast install --comfyui {setup.comfyui}")
        # Preview Any saves nothing. The 2.1 templates pass their text through one, so it has to stay cached.
        self._savers = {name for name, found in classes.items() if found["output_node"]} - {"PreviewAny"}

    def _prepared(self, node: Json, names: Mapping[str, str]) -> Json:
        """A cached Save Image would point at a deleted file. ComfyUI keys its cache on undeclared inputs too."""
        inputs = {
            key: names.get(value, value) if isinstance(value, str) else value for key, value in node["inputs"].items()
        }
        if node["class_type"] in self._savers:
            inputs["qwen_fast_job"] = uuid.uuid4().hex
        return node | {"inputs": inputs}

    def _outputs(self, workflow: Json) -> Json:
        prompt_id = self._client.submit(workflow)
        try:
            for _ in self._client.follow(prompt_id, float("inf")):
                self._check()
            result = self._client.wait(prompt_id)
        except PromptError:
            self._client.cancel(prompt_id)
            raise
        finally:
            self._client.post("/history", {"clear": True})
        if result.error is not None:
            self._check_card()
            raise PromptError(result.error)
        for node in result.outputs.keys() & result.cached:  # the files of its preview are gone
            result.outputs[node].pop("images", None)
        return result.outputs

    def _with_pictures(self, output: Json) -> Json:
        images = [{"filename": i["filename"], "data": self._client.download(i)} for i in output.get("images", ())]
        return output | ({"images": images} if images else {})

    def _check(self) -> None:
        self.process.check()
        if self._abandoned.is_set():
            raise PromptError("The caller no longer waits for the prompt.")

    def _check_card(self) -> None:
        """After some CUDA errors a process cannot use the card again, not even to ask for its free memory."""
        try:
            self._client.get("/system_stats")
        except PromptError as error:
            raise ServerError(f"ComfyUI can no longer use its card: {error}") from None
