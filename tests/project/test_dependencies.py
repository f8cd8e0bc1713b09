"""pyproject.toml against what the source imports and what constraints.txt pins."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
REQUIRED = PYPROJECT["project"]["dependencies"]
EXTRAS = PYPROJECT["project"]["optional-dependencies"]
INSTALLED = [*REQUIRED, *(line for extra in EXTRAS.values() for line in extra)]


def name_of(line):
    return canonicalize_name(Requirement(line).name)


def imported_packages(*folders):
    packages = set()
    for path in (path for folder in folders for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                packages |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                packages.add(node.module.partition(".")[0])
    return packages - sys.stdlib_module_names - {"kvrelay"}


def test_what_the_source_imports_is_declared():
    declared = set(map(name_of, REQUIRED + EXTRAS["gpu"] + EXTRAS["plot"]))
    providers = packages_distributions()
    packages = imported_packages("services", "shared", "kernels")

    assert "torch" in packages
    assert [
        package
        for package in packages
        if declared.isdisjoint(map(canonicalize_name, providers.get(package, [package])))
    ] == []


def test_every_dependency_has_both_bounds():
    def operators(line):
        return {bound.operator for bound in Requirement(line).specifier}

    lines = INSTALLED + PYPROJECT["build-system"]["requires"]
    assert [line for line in lines if not operators(line) >= {">=", "<"}] == []


def test_every_dependency_is_pinned_within_its_bounds():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = {name_of(line): line.partition("==")[2] for line in lines if not line.startswith("#")}

    # Torch's CUDA builds each require one version of Triton, so a pin could only conflict.
    assert set(map(name_of, INSTALLED)) - pins.keys() == {"triton"}
    assert [
        line
        for line in INSTALLED
        if name_of(line) in pins and pins[name_of(line)] not in Requirement(line).specifier
    ] == []
