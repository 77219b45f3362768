"""The benchmarks import only names that exist. Most need a GPU, so nothing else here would notice."""

import ast
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

SCRIPTS = sorted((Path(__file__).parents[1] / "benchmarks").glob("*.py"))


def names_bound_in(module):
    """Read the names that a module binds from its source, since it may need the GPU libraries."""
    tree = ast.parse(Path(find_spec(module).origin).read_text())
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return names


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.name)
def test_every_import_from_this_repository_exists(script):
    for node in ast.walk(ast.parse(script.read_text())):
        if not isinstance(node, ast.ImportFrom) or not node.module.startswith(("nibbleflow", "benchmarks")):
            continue
        is_package = find_spec(node.module).submodule_search_locations is not None
        for alias in node.names:
            if is_package:
                assert find_spec(f"{node.module}.{alias.name}") or hasattr(
                    import_module(node.module), alias.name
                )
            else:
                assert alias.name in names_bound_in(node.module)
