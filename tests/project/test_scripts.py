"""Most benchmarks take too long to run in a test, so a rename could break one unnoticed."""

import ast
import importlib
import importlib.util
from pathlib import Path

ROOT = Path(__file__).parents[2]


def exists(module, name):
    imported = importlib.import_module(module)
    is_package = hasattr(imported, "__path__")
    return hasattr(imported, name) or (is_package and importlib.util.find_spec(f"{module}.{name}"))


def test_what_the_benchmarks_import_from_the_project_exists():
    imports = [
        (path.name, node.module, alias.name)
        for path in (ROOT / "benchmarks").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith(("kvrelay", "harness"))
        for alias in node.names
    ]
    assert imports
    assert [each for each in imports if not exists(*each[1:])] == []
