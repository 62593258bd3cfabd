"""Runs ComfyUI, and ends it once its owner has gone: `python launcher.py OWNER_PID FOLDER main.py FLAGS...`.

An owner that is killed cannot stop ComfyUI, which would keep the card's memory, nor delete the pictures in FOLDER.
"""

import os
import runpy
import shutil
import sys
import threading

import psutil


def end_with(owner: psutil.Process, folder: str) -> None:
    owner.wait()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    _, owner, folder, *sys.argv = sys.argv
    threading.Thread(target=end_with, args=(psutil.Process(int(owner)), folder), daemon=True).start()
    sys.path[0] = os.path.dirname(sys.argv[0])
    runpy.run_path(sys.argv[0], run_name="__main__")
