"""The engine's modules form no cycle, and only the backends know their own names."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import batchline
from batchline.config import backend_names

PACKAGE = Path(batchline.__file__).parent


@pytest.fixture(scope="module")
def nodes():
    """Return every syntax node of each of the engine's modules, keyed by the module's name."""
    found = {}
    for path in PACKAGE.rglob("*.py"):
        name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        found[name.removesuffix(".__init__")] = list(ast.walk(ast.parse(path.read_text())))
    return found


def imported_by(node, modules):
    if isinstance(node, ast.Import):
        return {alias.name for alias in node.names}
    if not isinstance(node, ast.ImportFrom):
        return set()
    names = {f"{node.module}.{alias.name}" for alias in node.names}
    return {name if name in modules else node.module for name in names}


def test_no_modules_import_each_other_even_inside_functions(nodes):
    graph = {
        module: {name for node in own for name in imported_by(node, nodes)}
        for module, own in nodes.items()
    }
    assert "batchline.runtime.executor" in graph["batchline.runtime.ranks.worker"]
    TopologicalSorter(graph).prepare()  # its CycleError lists the modules


def test_nothing_outside_the_backends_names_one(nodes):
    names = set(backend_names()) - {"cpu"}  # which is also a device
    assert names >= {"triton", "flash", "reference"}
    for module, own in nodes.items():
        if module.startswith("batchline.runtime.backends"):
            continue
        for node in own:
            imports = imported_by(node, nodes)
            assert not any(name.endswith("_backend") for name in imports), module
            if isinstance(node, ast.Compare | ast.MatchValue):
                compared = {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)}
                assert not compared & names, module
            if isinstance(node, ast.Attribute):
                assert not ast.unparse(node).endswith("backend.name"), module
