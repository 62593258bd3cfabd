"""A worker's ComfyUI, whose input, output and temp folders are its own."""

import shutil
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Mapping
from pathlib import Path

from ..host import device_flags
from .process import LOG_LINES, THREAD_DIED, Process
from .setup import Setup

FOLDERS = ("input", "output", "temp")


class WorkerProcess(Process):
    """It may run for months, so only the end of its log is kept. With `echo`, all of it goes to our standard error."""

    def __init__(self, setup: Setup, environment: Mapping[str, str], echo: bool) -> None:
        flags = [*device_flags(), *setup.flags]
        if setup.cache is not None:
            setup.cache.create()
            flags += ["--user-directory", str(setup.cache.user_folder)]
            environment = {**environment, **setup.cache.environment}
        self.folder = Path(tempfile.mkdtemp(prefix="qwen-fast-worker-"))
        for name in (*FOLDERS, "no_frontend"):
            (self.folder / name).mkdir()
        flags += [
            f"--input-directory={self.folder / 'input'}",
            f"--output-directory={self.folder / 'output'}",
            f"--temp-directory={self.folder}",  # ComfyUI adds "temp"
            f"--front-end-root={self.folder / 'no_frontend'}",
        ]
        self._start(setup.comfyui, flags, environment, self.folder, subprocess.PIPE)
        self._last_lines: deque[str] = deque(maxlen=LOG_LINES)
        self._thread_died = False
        self._reader = threading.Thread(target=self._read_log, args=(echo,), daemon=True)
        self._reader.start()

    def log_text(self) -> str:
        self._reader.join(1)  # for the last lines of one that has ended
        return "".join(self._last_lines.copy())

    def delete_files(self) -> None:
        for name in FOLDERS:
            shutil.rmtree(self.folder / name, ignore_errors=True)
            (self.folder / name).mkdir(exist_ok=True)

    def stop(self) -> None:
        super().stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _worker_thread_died(self) -> bool:
        return self._thread_died

    def _read_log(self, echo: bool) -> None:
        for line in self.process.stdout or ():
            self._last_lines.append(line)
            self._thread_died |= line.startswith("Exception in thread") and THREAD_DIED in line
            if echo:
                sys.stderr.write(line)
