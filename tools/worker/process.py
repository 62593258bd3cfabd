"""A ComfyUI process on loopback, whose input, output and temp folders are its own."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path

from ...api_workflows.client import ServerError
from ..host import device_flags
from ..ports import LOOPBACK, free_port, is_listening
from .setup import Setup

START_TIMEOUT = 600
FOLDERS = ("input", "output", "temp")


class Process:
    """With `echo`, what ComfyUI prints goes to our standard error."""

    def __init__(self, setup: Setup, environment: Mapping[str, str], echo: bool) -> None:
        flags = [*device_flags(), *setup.flags]
        if setup.cache is not None:
            setup.cache.create()
            flags += ["--user-directory", str(setup.cache.user_folder)]
            environment = {**environment, **setup.cache.environment}
        self.folder, self._port = Path(tempfile.mkdtemp(prefix="qwen-fast-worker-")), free_port()
        self.url = f"http://{LOOPBACK}:{self._port}"
        for name in (*FOLDERS, "no_frontend"):
            (self.folder / name).mkdir()
        own = {
            "--listen": LOOPBACK,
            "--port": self._port,
            "--input-directory": self.folder / "input",
            "--output-directory": self.folder / "output",
            "--temp-directory": self.folder,  # ComfyUI adds "temp"
            "--front-end-root": self.folder / "no_frontend",
            "--database-url": "sqlite:///:memory:",
        }
        flags += ["--disable-api-nodes", *(f"{flag}={value}" for flag, value in own.items())]
        launcher = (Path(__file__).with_name("launcher.py"), os.getpid(), self.folder, setup.comfyui / "main.py")
        self._process = subprocess.Popen(
            [sys.executable, "-u", *map(str, launcher), *flags],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,  # Ray kills a dead replica's process group, before the launcher could clean up
        )
        self._last_lines: deque[str] = deque(maxlen=30)
        self._thread_died = False
        self._reader = threading.Thread(target=self._read_log, args=(echo,), daemon=True)
        self._reader.start()

    def wait_until_listening(self) -> None:
        deadline = time.monotonic() + START_TIMEOUT
        while not is_listening(self._port):
            self.check()
            if time.monotonic() > deadline:
                raise self._failure(f"ComfyUI did not start in {START_TIMEOUT} s")
            time.sleep(0.1)

    def check(self) -> None:
        """Raises if it can no longer run prompts."""
        if (code := self._process.poll()) is not None:
            raise self._failure(f"ComfyUI ended with status {code}")
        if self._thread_died:
            raise self._failure("ComfyUI's worker thread died")

    def delete_files(self) -> None:
        for name in FOLDERS:
            shutil.rmtree(self.folder / name, ignore_errors=True)
            (self.folder / name).mkdir(exist_ok=True)

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _read_log(self, echo: bool) -> None:
        for line in self._process.stdout or ():
            self._last_lines.append(line)
            self._thread_died |= line.startswith("Exception in thread") and "(prompt_worker):" in line
            if echo:
                sys.stderr.write(line)

    def _failure(self, what: str) -> ServerError:
        self._reader.join(1)
        return ServerError(f"{what}. The end of its log:\n{''.join(self._last_lines.copy())}")
