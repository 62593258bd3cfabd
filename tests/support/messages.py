"""Collects from the source every text that the server can put before a user of the editor.

Any string of several words counts, unless it stands where the editor never looks. So a new message cannot be missed.
"""

import ast
import re

from qwen_fast.tools.checkout import ROOT

FOLDERS = ("kernels", "model_patch", "nodes")
# Their text is for the log, a bug report, a STRING output or a picture. The editor draws its own from the figures.
PLAIN_TEXT = {
    "model_patch/compare/sheet.py",
    "model_patch/compare/wording.py",
    "model_patch/diagnosis.py",
    "nodes/report.py",
}
IN_NODE_DEFS = {"tooltip", "description", "display_name", "search_aliases"}  # locales/*/nodeDefs.json has those
# Keys, commands, and text that is searched for or only logged.
NOT_SHOWN = {
    *("this run", "previous run", "sped up", "partly sped up", "not sped up", "not sampled", "not used"),
    *(
        "q norm",
        "k norm",
        "text qkv",
        "qkv bias",
        "head norms",
        "image update",
        "{} update",
        "{} scale",
        "builds by variant",
    ),
    *("picture seen", "picture remembered", "token shared", "streamed bytes", "{}x{}x{}, {} warps, {} stages{}"),
    *("Repro command", "DLL load failed", "C compiler|Python\\.h", "failed to map segment", "out of memory"),
    *("-m pip install -U", "and no", "0 patches attached", "stock's block runs", "{} fell back"),
    *("Qwen Fast: converting %d layers to 8 bits.", "mode {}, by the setting QwenFast.Mode. {} {}"),
}
PROSE = re.compile(r"^.*?(?:^| )(?:[A-Za-z']+[,:.]?|\{\}) (?:\S+ )*?[a-z]{2,}\b")
PLACEHOLDER = re.compile(r"\{\w*\}")


def messages():
    """Where each one is, by its text. A placeholder is `{}`."""
    found, tooltips = {}, set(re.findall(r'"tooltip": "(.*?)"', (ROOT / "locales/en/nodeDefs.json").read_text("utf-8")))
    for file in sorted(file for folder in FOLDERS for file in (ROOT / folder).rglob("*.py")):
        if (name := file.relative_to(ROOT).as_posix()) not in PLAIN_TEXT:
            for text, line in _texts(ast.parse(file.read_text("utf-8"))):
                if PROSE.search(text) and text not in NOT_SHOWN and text not in tooltips:
                    found.setdefault(text, f"{name}:{line}")
    return found


def _texts(node):
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value.strip(), node.lineno
    elif isinstance(node, ast.JoinedStr):
        yield (
            "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in node.values).strip(),
            node.lineno,
        )
        for part in node.values:
            yield from _texts(part.value) if isinstance(part, ast.FormattedValue) else ()
    elif not _is_unseen(node):
        for child in ast.iter_child_nodes(node):
            yield from _texts(child)


def _is_unseen(node):
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    is_logged = isinstance(node, ast.Call) and ast.unparse(node.func).startswith(("LOG.", "warn_once"))
    is_in_schema = isinstance(node, ast.keyword) and node.arg in IN_NODE_DEFS
    return is_docstring or is_logged or is_in_schema or isinstance(node, ast.Assert)
