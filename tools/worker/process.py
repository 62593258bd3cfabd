"""Starts ComfyUI on loopback, waits for it, and tells when it has failed."""

import os
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from ...api_workflows.client import ServerError
from ..ports import LOOPBACK, free_port, is_listening

START_TIMEOUT = 600
LAUNCHER = Path(__file__).with_name("launcher.py")
FLAGS = (f"--listen={LOOPBACK}", "--database-url=sqlite:///:memory:", "--disable-api-nodes")
THREAD_DIED = "(prompt_worker):"  # from Python's report of an exception that ends ComfyUI's worker thread
LOG_LINES = 30  # in an error


class Process(ABC):
    """A subclass gives it folders and flags, and keeps what it prints."""

    @abstractmethod
    def log_text(self) -> str: ...

    @abstractmethod
    def _worker_thread_died(self) -> bool: ...

    def wait_until_listening(self) -> None:
        deadline = time.monotonic() + START_TIMEOUT
        while not is_listening(self.port):
            self.check()
            if time.monotonic() > deadline:
                raise self._failure(f"ComfyUI did not start in {START_TIMEOUT} s")
            time.sleep(0.05)

    def check(self) -> None:
        """Raises if it can no longer run prompts."""
        if (code := self.process.poll()) is not None:
            raise self._failure(f"ComfyUI ended with status {code}")
        if self._worker_thread_died():
            raise self._failure("ComfyUI's worker thread died")

    def stop(self) -> None:
        """It holds nothing worth an orderly shutdown."""
        self.process.kill()
        self.process.wait()

    def _start(
        self, comfyui: Path, flags: Sequence[str], environment: Mapping[str, str], folder: Path, output: IO[bytes] | int
    ) -> None:
        """If this process is killed, ComfyUI ends too, and deletes `folder`."""
        self.port = free_port()
        self.url = f"http://{LOOPBACK}:{self.port}"
        launcher = map(str, (LAUNCHER, os.getpid(), folder, comfyui / "main.py"))
        self.process = subprocess.Popen(
            [sys.executable, "-u", *launcher, *flags, *FLAGS, f"--port={self.port}"],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,  # Ray kills a dead replica's process group, before the launcher could clean up
        )

    def _failure(self, what: str) -> ServerError:
        tail = "\n".join(self.log_text().splitlines()[-LOG_LINES:])
        return ServerError(f"{what}. The end of its log:\n{tail}")
