"""What a user is told about a Triton that is missing or broken."""

import errno
import shutil
import subprocess
import sys

import pytest
import torch

from qwen_fast.kernels import advice, backend
from qwen_fast.kernels.cards import Card

PORTABLE, DESKTOP = r"D:\AI tools\python_embeded\python.exe", r"C:\Users\Ann Lee\ComfyUI\.venv\Scripts\python.exe"
NO_SM_121 = """PTXAS error: Internal Triton PTX codegen error
`ptxas` stderr:
ptxas fatal   : Value 'sm_121a' is not defined for option 'gpu-name'

Repro command: /somewhere/ptxas -lineinfo -v --gpu-name=sm_121a /tmp/a.ptx -o /tmp/a.ptx.o
"""


@pytest.fixture
def machine(monkeypatch):
    def become(python, pytorch="2.10.0+cu130"):
        windows = python.endswith(".exe")
        monkeypatch.setattr(advice, "WINDOWS", windows)
        monkeypatch.setattr(sys, "executable", python)
        monkeypatch.setattr(torch, "__version__", pytorch)
        for name in ("HOME", "USERPROFILE"):
            monkeypatch.setenv(name, r"C:\Users\Ann Lee" if windows else "/home/ann")

    monkeypatch.setattr(backend, "INTERPRETED", True)  # so that a CPU is no reason of its own
    return become


def refusal_without_triton(monkeypatch, error):
    monkeypatch.setattr(backend, "triton", None)
    monkeypatch.setattr(backend, "import_error", error)
    return backend.device_refusal(torch.device("cpu"))


def refusal_for(error):
    class Kernel:
        def __getitem__(self, grid):
            raise error

    with pytest.raises(backend.KernelError) as raised:
        backend.launch(Kernel(), (1,))
    return backend.build_refusal(raised.value)


@pytest.mark.parametrize(
    ("python", "pytorch", "ending"),
    [
        (PORTABLE, "2.8.0+cu129", r': .\python_embeded\python.exe -m pip install -U "triton-windows==3.4.*"'),
        (DESKTOP, "2.14.1", r': & "~\ComfyUI\.venv\Scripts\python.exe" -m pip install -U "triton-windows==3.8.*"'),
        ("/home/ann/my venv/python", "2.11.0a0", """: ~/'my venv/python' -m pip install -U "triton==3.6.*\""""),
        ("/home/anna/python", "3.0.0", ': /home/anna/python -m pip install -U "triton>=3.9"'),
        (PORTABLE, "2.7.1", "Update PyTorch to 2.8 or newer, and triton-windows with it."),
    ],
)
def test_the_command_suits_this_python_and_pytorch(monkeypatch, machine, python, pytorch, ending):
    machine(python, pytorch)
    reason, fix = refusal_without_triton(monkeypatch, ModuleNotFoundError("No module named 'triton'", name="triton"))
    assert (reason, fix[-len(ending) :]) == ("Triton is not installed", ending)


@pytest.mark.parametrize(
    ("error", "fix"),
    [
        (ImportError("DLL load failed while importing libtriton"), "vc_redist"),
        (ModuleNotFoundError("No module named 'triton._C'", name="triton._C"), "--force-reinstall"),
    ],
)
def test_a_broken_install_is_not_called_a_missing_one(monkeypatch, machine, error, fix):
    machine(PORTABLE)
    refusal = refusal_without_triton(monkeypatch, error)
    assert str(error) in refusal.reason
    assert fix in refusal.fix


@pytest.mark.parametrize(("version", "refused"), [((3, 3), True), ((3, 4), False)])
def test_the_oldest_triton(monkeypatch, machine, version, refused):
    monkeypatch.setattr(backend, "TRITON", version)
    assert bool(backend.device_refusal(torch.device("cpu"))) == refused


def test_a_card_that_ptxas_does_not_know_is_not_blamed_on_gcc():
    reason, fix = refusal_for(RuntimeError(NO_SM_121))
    assert "Value 'sm_121a' is not defined" in reason
    assert "TRITON_PTXAS_PATH" in fix
    assert "gcc" not in fix


@pytest.mark.parametrize(
    ("error", "fix"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), "A disk is full"),
        (OSError(errno.EDQUOT, "Disk quota exceeded"), "A disk is full"),
        (OSError(errno.EROFS, "Read-only file system", "/home/ann/.triton"), "Triton cannot use its cache"),
        (OSError(errno.EACCES, "Permission denied", "/home/ann/.triton/cache/K"), "Triton cannot use its cache"),
        (ImportError("cuda_utils.so: failed to map segment from shared object"), "Triton cannot use its cache"),
    ],
)
def test_a_full_or_read_only_cache_is_named(monkeypatch, machine, error, fix):
    machine("/usr/bin/python3")
    monkeypatch.setenv("TRITON_CACHE_DIR", "/home/ann/.triton/cache")
    found = refusal_for(error).fix
    assert found.startswith(fix)
    assert "~/.triton/cache" in found
    assert "TRITON_CACHE_DIR" in found


def test_triton_s_own_error_for_a_cache_that_it_cannot_make(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.raises(OSError, match="cache") as raised:
        backend.triton.runtime.cache.get_cache_manager("00")
    assert refusal_for(raised.value).fix.startswith("Triton cannot use its cache")


def test_a_program_that_may_not_run_is_not_blamed_on_the_cache():
    assert "cache" not in refusal_for(OSError(errno.EACCES, "Permission denied", "/usr/bin/ptxas")).fix


@pytest.mark.parametrize(("free", "fix"), [(0, "A disk is full"), (2**30, "Triton needs a C compiler")])
def test_a_compiler_that_fails_on_a_full_disk_is_not_called_missing(monkeypatch, machine, tmp_path, free, fix):
    machine("/usr/bin/python3")
    usage = shutil.disk_usage(tmp_path)._replace(free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    assert refusal_for(subprocess.CalledProcessError(1, ["gcc", "cuda_utils.c"])).fix.startswith(fix)


def test_portable_python_s_missing_folders_are_named(monkeypatch, machine, tmp_path):
    machine(PORTABLE)
    home = tmp_path / "python_embeded"
    (home / "include").mkdir(parents=True)
    monkeypatch.setattr(sys, "base_prefix", str(home))
    error = subprocess.CalledProcessError(1, [r"C:\Users\Ann Lee\triton\tcc.exe", "cuda_utils.c"])
    reason, fix = refusal_for(error)
    assert reason.endswith("(tcc.exe ended with status 1)")
    assert "python_embeded has no include/Python.h and no libs" in fix
    (home / "include" / "Python.h").touch()
    (home / "libs").mkdir()
    assert "missing" not in refusal_for(error).fix


def test_a_triton_of_another_pytorch_gets_the_right_one(machine):
    machine(PORTABLE, "2.9.1")
    assert advice.for_build(TypeError("an unexpected keyword"), "3.8.0").endswith('"triton-windows==3.5.*"')
    assert "report it" in advice.for_build(TypeError("an unexpected keyword"), "3.5.1")


@pytest.mark.parametrize(("version", "expected"), [((3, 5), None), ((3, 6), "scaled")])
def test_an_rtx_50_multiplies_fp8_only_with_a_triton_that_does_so_at_full_rate(monkeypatch, version, expected):
    monkeypatch.setattr(backend, "TRITON", version)
    assert backend.fp8_dot(Card((12, 0), 170)) == expected
