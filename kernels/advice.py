"""What to do about a Triton that is missing or broken, for this system, Python and PyTorch."""

import errno
import os
import re
import shlex
import shutil
import sys
import tempfile
from pathlib import Path, PureWindowsPath
from typing import Any, TypeGuard

import torch

Version = tuple[int, ...]
# A release of PyTorch is promised to work with one minor release of Triton only.
TRITON_FOR_TORCH: dict[Version, Version] = {
    (2, 8): (3, 4),
    (2, 9): (3, 5),
    (2, 10): (3, 6),
    (2, 11): (3, 6),
    (2, 12): (3, 7),
    (2, 13): (3, 7),
    (2, 14): (3, 8),
    (2, 15): (3, 9),
}
UPDATE = "Update Qwen Fast. If this stays, report it with the page /qwen_fast/status of your ComfyUI."
WINDOWS = sys.platform == "win32"
PORTABLE = "python_embeded"  # as portable ComfyUI spells it
BUILD_BYTES = 2**24  # a compiler that fails with less than this free is taken to have run out


def minor_version(version: str) -> Version:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def cause(error: BaseException) -> str:
    """The line of an error that says what went wrong. Reports get shared, so it leaves out the user's name."""
    if _is_failed_command(error):
        program = error.cmd if isinstance(error.cmd, str) else error.cmd[0]
        return f"{PureWindowsPath(program).name} ended with status {error.returncode}"
    lines = [line for line in str(error).splitlines() if line.strip() and not line.startswith("Repro command")]
    line = " ".join(lines[-1].split()) if lines else ""
    return f"{type(error).__name__}: {_without_home(line)[:200]}"


def install(*options: str) -> str:
    package, ours = "triton-windows" if WINDOWS else "triton", minor_version(torch.__version__)
    if ours < min(TRITON_FOR_TORCH):
        return f"Update PyTorch to {_dotted(min(TRITON_FOR_TORCH))} or newer, and {package} with it."
    paired = TRITON_FOR_TORCH.get(ours)
    release = f"=={_dotted(paired)}.*" if paired else f">={_dotted(max(TRITON_FOR_TORCH.values()))}"
    place, python = _python()
    command = " ".join([python, "-m pip install -U", *options, f'"{package}{release}"'])
    return f"To install the {package} release for PyTorch {_dotted(ours)}, close ComfyUI and run{place}: {command}"


def for_import(error: BaseException) -> str:
    if WINDOWS and "DLL load failed" in str(error):
        return "Install Microsoft's Visual C++ Redistributable: https://aka.ms/vs/17/release/vc_redist.x64.exe"
    return install("--force-reinstall", "--no-deps")


def for_build(error: BaseException, triton_version: str) -> str:
    text, paired = str(error), TRITON_FOR_TORCH.get(minor_version(torch.__version__))
    if _is_disk_full(error):
        return (
            f"A disk is full. Make room for Triton's cache, {_without_home(str(_cache()))}, and for temporary files, "
            "or set TRITON_CACHE_DIR and TMPDIR to folders on another disk. Then restart ComfyUI."
        )
    if _is_cache_unusable(error):
        return (
            f"Triton cannot use its cache, {_without_home(str(_cache()))}. Set TRITON_CACHE_DIR to a folder that "
            "ComfyUI may write to and run programs from, and restart ComfyUI."
        )
    if "gpu-name" in text:
        return (
            "This Triton's ptxas is older than the card. Update PyTorch and Triton together, or set "
            "TRITON_PTXAS_PATH to the ptxas of a current CUDA toolkit."
        )
    if _is_failed_command(error) or re.search(r"C compiler|Python\.h", text):
        return _for_c_compiler()
    if "DLL load failed" in text:
        return r"Triton's cache may be from another Python. Delete the folder .triton\cache in your home folder."
    if paired and paired != minor_version(triton_version):
        return install()
    return UPDATE


def _is_failed_command(error: BaseException) -> TypeGuard[Any]:
    """Whether a compiler that Triton started has failed. The pack itself starts no program."""
    return type(error).__name__ == "CalledProcessError"


def _is_disk_full(error: BaseException) -> bool:
    """The C compiler and ptxas write to the temporary folder, and their errors carry no number."""
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    from_compiler = _is_failed_command(error) or "ptxas" in str(error)
    return from_compiler and shutil.disk_usage(tempfile.gettempdir()).free < BUILD_BYTES


def _is_cache_unusable(error: BaseException) -> bool:
    """A folder on the way to it may be at fault too. On a `noexec` mount, the modules in it cannot be mapped."""
    if isinstance(error, OSError) and error.filename:
        path, cache = Path(os.fsdecode(error.filename)), _cache()
        return path.is_relative_to(cache) or cache.is_relative_to(path)
    return "failed to map segment" in str(error)


def _cache() -> Path:
    from triton import knobs

    return Path(knobs.cache.dir)


def _for_c_compiler() -> str:
    """Triton builds a small C module before its first launch. triton-windows brings a compiler for that."""
    python = _dotted(sys.version_info[:2])
    if not WINDOWS:
        return (
            "Triton needs a C compiler and Python's headers. "
            f"On Debian or Ubuntu, run: sudo apt install gcc python{python}-dev"
        )
    home = Path(sys.base_prefix)
    if missing := [name for name in ("include/Python.h", "libs") if not (home / name).exists()]:
        return (
            f"Python's headers or libraries are missing: {home.name} has no {' and no '.join(missing)}. Copy the "
            f"folders include and libs of Python {python} into it. https://github.com/triton-lang/triton-windows "
            "links them in its notes for ComfyUI."
        )
    return f"The console has the compiler's own message. Check that the headers in {home.name} are Python {python}'s."


def _python() -> tuple[str, str]:
    """Where to type the command, and how to name this Python there."""
    python = _without_home(sys.executable)
    if not WINDOWS:
        return "", f"~/{shlex.quote(python[2:])}" if python.startswith("~/") else shlex.quote(python)
    if PureWindowsPath(python).parent.name == PORTABLE:
        return f", in the folder that holds {PORTABLE}", rf".\{PORTABLE}\python.exe"
    return ", in PowerShell", f'& "{python}"'


def _without_home(text: str) -> str:
    return re.sub(rf"(?<![\w./\\]){re.escape(os.path.expanduser('~'))}(?=[/\\])", "~", text)


def _dotted(version: Version) -> str:
    return ".".join(map(str, version))
