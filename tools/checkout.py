"""Makes this checkout importable as `qwen_fast`, whatever its folder is called and without installing it.

As a program it then runs a module or a script: `python tools/checkout.py qwen_fast.tools.cli demo`.
"""

import importlib.util
import runpy
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def register() -> None:
    # On the path, our `nodes` and `server` would hide ComfyUI's modules of the same names.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() not in (ROOT, ROOT / "tools")]
    if "qwen_fast" in sys.modules:
        return
    spec = importlib.util.spec_from_file_location("qwen_fast", ROOT / "__init__.py")
    assert spec is not None
    assert spec.loader is not None
    package = sys.modules["qwen_fast"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)


def python_command(target: str, *arguments: str) -> list[str]:
    """The command line that runs a module or a script in a new process, with this checkout importable."""
    return [sys.executable, str(Path(__file__).resolve()), target, *arguments]


def main() -> None:
    register()
    del sys.argv[0]
    if sys.argv[0].endswith(".py"):
        runpy.run_path(sys.argv[0], run_name="__main__")
    else:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
