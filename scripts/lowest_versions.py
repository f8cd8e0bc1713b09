"""Print each dependency pinned to its lower bound, for `make test-lowest`."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

# Each would bring gigabytes of CUDA libraries, so a run on a GPU checks their lower bounds.
LEFT_AS_INSTALLED = {"nixl", "torch"}

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for line in project["dependencies"] + project["optional-dependencies"]["plot"]:
    requirement = Requirement(line)
    if requirement.name not in LEFT_AS_INSTALLED:
        (lowest,) = (bound.version for bound in requirement.specifier if bound.operator == ">=")
        print(f"{requirement.name}=={lowest}")
