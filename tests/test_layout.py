"""The direction of imports, and who may touch ComfyUI's insides. docs/architecture.md gives the reasons."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

from qwen_fast.tools.checkout import ROOT

# A part may import those on earlier lines, and none on its own line.
LEVELS = """
api_workflows kernels model_patch.settings model_patch.totals
model_patch.host
model_patch.report model_patch.support model_patch.loading
model_patch.graphs model_patch.diagnosis
model_patch.linear
model_patch.runtime
model_patch.qwen_image model_patch.qwen_image21 model_patch.text_encoder model_patch.vae
model_patch.families
model_patch.mismatch model_patch.status model_patch.preparation
model_patch.run
model_patch.attach
model_patch.compare model_patch.switch
nodes
tools.checkout tools.ports tools.recipe
tools.host tools.recipe21
tools.arguments tools.seeded tools.worker
tools.server tools.warm_up
tools.serve
tools.bench
tools.binaries tools.demo tools.doctor tools.install
tools.cli
"""
LEVEL = {part: level for level, line in enumerate(LEVELS.splitlines()) for part in line.split()}
FOLDERS = ("api_workflows", "kernels", "model_patch", "nodes", "tools")
FILES = [file for folder in FOLDERS for file in (ROOT / folder).rglob("*.py")]
TREES = {".".join(file.relative_to(ROOT).with_suffix("").parts): ast.parse(file.read_text("utf-8")) for file in FILES}
COMFYUI = ("comfy", "comfy_aimdo", "comfy_kitchen", "comfy_api", "nodes", "folder_paths", "server")
NOT_COMFYUIS = {"_replace", "_fields", "_asdict", "_C", "_addmm_activation", "_cuda_endAllocateToPool"}
NOT_COMFYUIS |= {"_scaled_dot_product_cudnn_attention", "_cuda_endAllocateCurrentStreamToPool", "_sleep"}
NOT_COMFYUIS |= {"_CUDAGraph", "_cuda_clearCublasWorkspaces"}


def part_of(module):
    return next((part for part in LEVEL if f"{module}.".startswith(f"{part}.")), None)


def own_imports(module):
    """Those inside functions too."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = [*module.split(".")[: -node.level], *filter(None, [node.module])]
            for alias in node.names:
                names = [
                    ".".join([*base, *tail]) for tail in ([alias.name], [alias.name, "__init__"], [], ["__init__"])
                ]
                yield from [name for name in names if name in TREES][:1]


def outside_imports(module):
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_every_file_has_a_level():
    assert {module for module in TREES if part_of(module) is None} == {"model_patch.__init__", "tools.__init__"}


def test_imports_point_one_way():
    pairs = {(part_of(module), part_of(other), module) for module in TREES for other in own_imports(module)}
    assert len(pairs) > 100
    assert [(module, low) for high, low, module in pairs if high != low and LEVEL[high] <= LEVEL[low]] == []


def test_the_service_needs_no_development_tool():
    service = {"tools.serve", "tools.warm_up", "tools.worker"}
    used = {part_of(other) for module in TREES if part_of(module) in service for other in own_imports(module)}
    assert used - service == {"api_workflows", "tools.arguments", "tools.checkout", "tools.host", "tools.ports"}


def test_no_import_cycle():
    order = graphlib.TopologicalSorter({module: set(own_imports(module)) for module in TREES}).static_order()
    assert set(order) == set(TREES)


def test_comfyui_stays_at_the_edge():
    importers = {part_of(module) for module in TREES if set(outside_imports(module)) & set(COMFYUI)}
    assert {part for part in importers if not part.startswith("tools")} == {
        "model_patch.host",
        "model_patch.loading",
        "model_patch.compare",
        "nodes",
    }


def reaches_inside(node):
    if isinstance(node, ast.Call):
        named = [arg.value for arg in node.args[1:2] if isinstance(arg, ast.Constant) and isinstance(arg.value, str)]
        function = getattr(node.func, "id", "")
        private = function in ("getattr", "hasattr") and any(re.match("_[^_]", name) for name in named)
        on_others = function in ("vars", "setattr", "delattr") and getattr(node.args[0], "id", "") != "cls"
        return private or on_others
    if not isinstance(node, ast.Attribute) or ast.unparse(node.value) in ("self", "cls", "other", "super()"):
        return False
    return node.attr == "__dict__" or (bool(re.match("_[^_]", node.attr)) and node.attr not in NOT_COMFYUIS)


@pytest.mark.parametrize("folder", ["kernels", "model_patch", "nodes"])
def test_only_host_reads_private_attributes(folder):
    modules = [module for module in TREES if module.startswith(folder) and part_of(module) != "model_patch.host"]
    assert [(name, node.lineno) for name in modules for node in ast.walk(TREES[name]) if reaches_inside(node)] == []


def test_the_list_of_temporary_patches_is_whole():
    source = Path(ROOT, "model_patch/host/overrides.py").read_text("utf-8")
    patched = set(re.findall(r'_overriding\("(\w+)"', source))
    listed = {name for row in re.findall(r"^\|.*?\|(.*?)\|", source, re.M) for name in re.findall(r"`(\w+)`", row)}
    assert patched == listed != set()
